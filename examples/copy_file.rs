//! Copies a file of any size through a second process, by put-with-signal.
//!
//! The sender puts chunks into a ring in the receiver's memory. The receiver writes them out, and puts
//! back how far it has come and a checksum. DST is replaced only once the copy is whole.
//!
//! ```sh
//! cargo run --release --example copy_file -- SRC DST
//! ```

use std::{
    env,
    error::Error,
    fs::{self, File},
    io::{self, Read, Write},
    os::{
        fd::{AsFd, OwnedFd},
        unix::{
            fs::{MetadataExt, OpenOptionsExt},
            net::UnixStream,
        },
    },
    path::{Path, PathBuf},
    process::{self, Command, ExitCode},
    sync::{Arc, OnceLock},
};

use crc32fast::Hasher;
use rucx::{Deadline, Endpoint, Region, RemoteKey, Rights, Signal, Worker};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// Each region starts with a count that the other side raises.
const COUNT: usize = 0;
/// After it, the sender's region has a checksum, and the receiver's has the ring.
const BODY: usize = 8;
const SLOTS: u64 = 4;
/// A slot is a length and then a chunk. An empty chunk ends the file.
const CHUNK: usize = 1 << 20;
const SLOT: usize = 8 + CHUNK;
/// A disk may take any time, and a peer that dies still ends a wait.
const NEVER: Deadline = Deadline::NEVER;

fn main() -> ExitCode {
    let result = match &env::args_os().skip(1).collect::<Vec<_>>()[..] {
        [role] if role == "--receive" => receive(),
        [source, destination] => copy(source.as_ref(), destination.as_ref()),
        _ => Err("usage: copy_file SRC DST".into()),
    };
    result
        .inspect_err(|error| eprintln!("copy_file: {error}"))
        .map_or(ExitCode::FAILURE, |()| 0.into())
}

fn copy(source: &Path, destination: &Path) -> Result<()> {
    let input = File::open(source).map_err(|cause| format!("can't open {source:?}: {cause}"))?;
    let about = input.metadata()?;
    if about.is_dir() {
        return Err(format!("{source:?} is a directory").into());
    }
    let mode = match fs::metadata(destination) {
        Ok(old) if (old.dev(), old.ino()) == (about.dev(), about.ino()) => {
            return Err(format!("{source:?} and {destination:?} are the same file").into());
        }
        Ok(old) if old.is_dir() => return Err(format!("{destination:?} is a directory").into()),
        Ok(old) if !old.is_file() => return Err(format!("{destination:?} is no plain file").into()),
        // As with `cp`, a private file stays private.
        Ok(old) => old.mode(),
        Err(_) => about.mode(),
    };
    let cant_write = |cause| format!("can't write {destination:?}: {cause}");
    let behind_links = fs::canonicalize(destination).unwrap_or_else(|_| destination.into());
    let path = behind_links.with_file_name(format!(".copy_file-{}", process::id()));
    let output = File::options().write(true).create_new(true).mode(mode & 0o777).open(&path);
    let (output, draft) = (output.map_err(cant_write)?, Draft(path));

    let len = send(input, output)?;
    fs::rename(&draft.0, behind_links).map_err(cant_write)?;
    Ok(writeln!(io::stdout(), "copied {len} bytes")?)
}

/// A file that is removed unless it was renamed.
struct Draft(PathBuf);

impl Drop for Draft {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

fn slot(chunk: u64) -> usize {
    BODY + (chunk % SLOTS) as usize * SLOT
}

fn send(input: File, output: File) -> Result<u64> {
    let worker = rucx::init()?.worker()?;
    let (line, theirs) = UnixStream::pair()?;
    let mut receiver = Command::new(env::current_exe()?)
        .arg("--receive")
        .stdin(OwnedFd::from(theirs))
        .stdout(output)
        .spawn()?;
    let side = Side::meet(worker, line, BODY + 4)?;

    let (mut chunk, mut checksum, mut len) = (Vec::with_capacity(CHUNK), Hasher::new(), 0);
    for index in 0.. {
        chunk.clear();
        len += (&input).take(CHUNK as u64).read_to_end(&mut chunk)? as u64;
        checksum.update(&chunk);
        side.wait_for_count((index + 1u64).saturating_sub(SLOTS))?;
        side.peer.put(&chunk.len().to_ne_bytes(), &side.key, slot(index), NEVER)?;
        side.put_and_count(&chunk, slot(index) + 8, index + 1)?;
        if chunk.is_empty() {
            side.wait_for_count(index + 1)?;
            break;
        }
    }
    // The receiver's last flush may need this worker.
    side.worker.wait_until(NEVER, || !matches!(receiver.try_wait(), Ok(None)))?;
    if !receiver.wait()?.success() || side.region.load::<u32>(BODY)? != checksum.finalize() {
        return Err("the receiver didn't write what was sent".into());
    }
    Ok(len)
}

/// Its standard input is the line to the sender, and its standard output the file.
fn receive() -> Result<()> {
    let line = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let mut output = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    let side = Side::meet(rucx::init()?.worker()?, line, BODY + SLOTS as usize * SLOT)?;

    let (mut buffer, mut checksum) = (vec![0; CHUNK], Hasher::new());
    for index in 0.. {
        side.wait_for_count(index + 1)?;
        let len: usize = side.region.load(slot(index))?;
        let chunk = buffer.get_mut(..len).ok_or("a chunk is too long")?;
        side.region.read(slot(index) + 8, chunk)?;
        output.write_all(chunk).map_err(|cause| format!("can't write the copy: {cause}"))?;
        checksum.update(chunk);
        side.put_and_count(&checksum.clone().finalize().to_ne_bytes(), BODY, index + 1)?;
        if len == 0 {
            break;
        }
    }
    side.peer.flush(NEVER)?;
    Ok(output.sync_all()?)
}

/// One of the two processes.
struct Side {
    worker: Worker,
    region: Region,
    peer: Endpoint,
    key: RemoteKey,
    lost: Arc<OnceLock<rucx::Error>>,
}

impl Side {
    fn meet(worker: Worker, mut line: UnixStream, len: usize) -> Result<Self> {
        let region = worker.context().allocate(len, Rights::WRITE)?;
        let mut swap = |ours: &[u8]| -> Result<Vec<u8>> {
            line.write_all(&[&ours.len().to_ne_bytes(), ours].concat())?;
            let mut len = [0; 8];
            line.read_exact(&mut len).map_err(|_| "the other process has gone")?;
            let mut theirs = vec![0; usize::from_ne_bytes(len)];
            Ok(line.read_exact(&mut theirs).map(|()| theirs)?)
        };
        let peer = worker.connect(&swap(worker.address())?)?;
        let key = worker.context().unpack_key(&swap(region.key())?)?;
        let lost = Arc::new(OnceLock::new());
        let hook = lost.clone();
        peer.on_failure(move |error| drop(hook.set(error)));
        Ok(Self { worker, region, peer, key, lost })
    }

    /// The count implies these bytes, and all that were put before them.
    fn put_and_count(&self, bytes: &[u8], offset: usize, count: u64) -> rucx::Result<()> {
        self.peer.put_signal(bytes, &self.key, offset, Signal::set(count, &self.key, COUNT), NEVER)
    }

    fn wait_for_count(&self, least: u64) -> Result<()> {
        let is_reached = || self.region.load::<u64>(COUNT).is_ok_and(|count| count >= least);
        self.worker.wait_until(NEVER, || is_reached() || self.lost.get().is_some())?;
        match self.lost.get() {
            Some(error) if !is_reached() => {
                Err(format!("the other process has gone: {error}").into())
            }
            _ => Ok(()),
        }
    }
}
