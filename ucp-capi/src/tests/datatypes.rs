//! Generic datatypes, and what their `unpack` is given.

use std::{cell::Cell, ffi::c_void};

use super::fixture::*;

tests! {
    served: [no_element_is_split_between_two_calls_of_unpack],
}

/// What a datatype of these tests starts: a count of those that are open, a buffer, and its packed length.
struct Pass(*const Cell<i32>, Handle, usize);

unsafe fn buffer_of<T>(pass: Handle, offset: usize) -> *mut T {
    (*pass.cast::<Pass>()).1.cast::<T>().add(offset)
}

unsafe extern "C" fn size(pass: Handle) -> usize {
    (*pass.cast::<Pass>()).2
}

/// A datatype with the `pack` and `unpack` of `ops`, which packs a byte for each that is counted. `open` counts
/// the passes that have started and not finished.
pub(super) unsafe fn generic(open: &Cell<i32>, ops: GenericOps) -> u64 {
    unsafe extern "C" fn start_unpack(open: Handle, buffer: Handle, count: usize) -> Handle {
        (*open.cast::<Cell<i32>>()).update(|open| open + 1);
        Box::into_raw(Box::new(Pass(open.cast(), buffer, count))).cast()
    }
    unsafe extern "C" fn start_pack(open: Handle, buffer: *const c_void, count: usize) -> Handle {
        start_unpack(open, buffer.cast_mut(), count)
    }
    unsafe extern "C" fn finish(pass: Handle) {
        (*Box::from_raw(pass.cast::<Pass>()).0).update(|open| open - 1);
    }
    let ops = GenericOps {
        start_pack: Some(start_pack),
        start_unpack: Some(start_unpack),
        packed_size: Some(size),
        finish: Some(finish),
        ..ops
    };
    made(|out| ucp_dt_create_generic(&ops, bytes_of(open) as Handle, out))
}

/// It has the low byte of each `u16`, and packs three at a time.
pub(super) unsafe fn low_bytes(open: &Cell<i32>) -> u64 {
    unsafe extern "C" fn pack(pass: Handle, offset: usize, into: Handle, room: usize) -> usize {
        let from = buffer_of::<u16>(pass, offset);
        (0..room.min(3)).map(|at| *into.cast::<u8>().add(at) = *from.add(at) as u8).count()
    }
    unsafe extern "C" fn unpack(
        pass: Handle,
        offset: usize,
        from: *const c_void,
        len: usize,
    ) -> Status {
        let into = buffer_of::<u16>(pass, offset);
        (0..len).for_each(|at| *into.add(at) = (*from.cast::<u8>().add(at)).into());
        UCS_OK
    }
    generic(open, c!(GenericOps { pack: Some(pack), unpack: Some(unpack) }))
}

/// No piece of a transport's is a multiple of it.
const ELEMENT: usize = 36;

/// Bytes that are packed in whole elements, and unpacked only so. Open MPI can't take parts of its longer ones.
unsafe fn whole_elements(open: &Cell<i32>) -> u64 {
    unsafe extern "C" fn pack(pass: Handle, offset: usize, into: Handle, room: usize) -> usize {
        let len = room.min(size(pass) - offset) / ELEMENT * ELEMENT;
        into.cast::<u8>().copy_from(buffer_of(pass, offset), len);
        len
    }
    unsafe extern "C" fn unpack(
        pass: Handle,
        offset: usize,
        from: *const c_void,
        len: usize,
    ) -> Status {
        buffer_of::<u8>(pass, offset).copy_from(from.cast(), len);
        if len.is_multiple_of(ELEMENT) { UCS_OK } else { UCS_ERR_INVALID_PARAM }
    }
    generic(open, c!(GenericOps { pack: Some(pack), unpack: Some(unpack) }))
}

/// The first sends queue, since they come before the connection.
unsafe fn no_element_is_split_between_two_calls_of_unpack(path: Path) {
    let (pair, open) = (Pair::unconnected(path, 8), Cell::new(0));
    let (generic, worker) = (typed(whole_elements(&open)), pair.target.worker);
    for count in [400, 1, 100, 400, 2000, 4500, 15_000, 70_001] {
        let data = pattern(count * ELEMENT, 0);
        let mut rooms = vec![vec![0; data.len()]; 4];
        let mut requests = Vec::new();
        for room in &mut rooms {
            requests.push(ucp_tag_recv_nbx(worker, room.as_mut_ptr(), data.len(), 1, 0, &generic));
            requests.push(ucp_tag_send_nbx(pair.ep, data.as_ptr(), data.len(), 1, &generic));
        }
        requests.into_iter().for_each(|request| ok(pair.wait(request)));
        assert!(open.get() == 0 && rooms.iter().all(|room| *room == data), "{count} elements");
    }
    ucp_dt_destroy(generic.datatype);
}
