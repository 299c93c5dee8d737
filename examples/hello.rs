//! Each rank puts a greeting into the memory of the next.

use std::time::Duration;

fn main() -> rucx::Result<()> {
    let patience = Duration::from_secs(60);
    let mut job = rucx::Job::join()?; // Alone, or one rank under `mpiexec`.
    let context = rucx::init()?;
    let worker = context.worker()?;
    let inbox = context.allocate(5, rucx::Rights::WRITE)?;
    job.serve(&worker);

    // Learn the next rank's address, and the key to its inbox.
    let next = (job.rank() + 1) % job.size();
    let endpoint = worker.connect(&job.exchange(worker.address(), patience)?[next])?;
    let key = context.unpack_key(&job.exchange(inbox.key(), patience)?[next])?;

    endpoint.put(b"hello", &key, 0, patience)?;
    endpoint.flush(patience)?; // Now the bytes are visible there.
    job.barrier(patience)?;

    let greeting: [u8; 5] = inbox.load(0)?;
    assert_eq!(&greeting, b"hello");
    println!("rank {} of {} got {}", job.rank(), job.size(), greeting.escape_ascii());
    job.finish(patience)
}
