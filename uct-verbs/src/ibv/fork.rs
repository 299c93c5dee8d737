//! Keeps a forked child from holding its parent's queue pairs open.

use std::{ffi::c_void, ptr, sync::Once};

use rustix::{
    fs::{Mode, OFlags},
    mm::{self, MapFlags, ProtFlags},
};

/// The kernel destroys a dead process's queue pairs when the device's file is last closed, and a
/// provider's mappings of that file keep it open. So a child gives up its copies of them.
pub(super) fn unmap_devices_in_children() {
    static INSTALL: Once = Once::new();
    // SAFETY: the handler is a plain function that doesn't unwind.
    INSTALL.call_once(|| unsafe {
        libc::pthread_atfork(None, None, Some(in_child));
    });
}

/// Runs right after a fork, so it allocates nothing and takes no lock.
extern "C" fn in_child() {
    let flags = OFlags::RDONLY | OFlags::CLOEXEC;
    let Ok(maps) = rustix::fs::open(c"/proc/self/maps", flags, Mode::empty()) else { return };
    let (mut chunk, mut line, mut len) = ([0; 2048], [0; 160], 0);
    while let Ok(read @ 1..) = rustix::io::read(&maps, &mut chunk) {
        for &byte in &chunk[..read] {
            if byte == b'\n' {
                if let Some((start, end)) = device_mapping(&line[..len]) {
                    let at = ptr::without_provenance_mut::<c_void>(start);
                    let flags = MapFlags::PRIVATE | MapFlags::FIXED | MapFlags::NORESERVE;
                    // SAFETY: these are the parent's queues and doorbells, which a child can't use.
                    // The range stays taken, in case its owner unmaps it later.
                    let _ =
                        unsafe { mm::mmap_anonymous(at, end - start, ProtFlags::empty(), flags) };
                }
                len = 0;
            } else if len < line.len() {
                line[len] = byte;
                len += 1;
            }
        }
    }
}

/// The range on a line of `/proc/self/maps`, if it maps a verbs device.
fn device_mapping(line: &[u8]) -> Option<(usize, usize)> {
    let mut columns = str::from_utf8(line).ok()?.split_ascii_whitespace();
    let (start, end) = columns.next()?.split_once('-')?;
    columns.nth(4)?.strip_prefix("/dev/infiniband/uverbs")?;
    Some((usize::from_str_radix(start, 16).ok()?, usize::from_str_radix(end, 16).ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_mappings_of_verbs_devices_are_picked() {
        let line = |path: &str| format!("7f00a000-7f00c000 rw-s 00002000 00:05 412    {path}");
        let picked = |path| device_mapping(line(path).as_bytes());
        assert_eq!(picked("/dev/infiniband/uverbs12"), Some((0x7f00_a000, 0x7f00_c000)));
        assert_eq!(picked("/srv/dev/infiniband/uverbs0"), None);
        assert_eq!(picked("[heap]"), None);
        assert_eq!(picked(""), None);
    }
}
