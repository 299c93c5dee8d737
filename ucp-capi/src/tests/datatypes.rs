//! What a generic datatype's `unpack` is given.

use std::{cell::Cell, ffi::c_void};

use super::fixture::*;

tests! {
    served: [no_element_is_split_between_two_calls_of_unpack],
}

/// No piece of a transport's is a multiple of it.
const ELEMENT: usize = 36;

/// Bytes that are packed in whole elements, and unpacked only so. Open MPI can't take parts of its longer ones.
unsafe fn whole_elements(splits: &Cell<usize>) -> u64 {
    struct Pass(*const Cell<usize>, *mut u8, usize);
    unsafe extern "C" fn start_unpack(splits: Handle, buffer: Handle, count: usize) -> Handle {
        Box::into_raw(Box::new(Pass(splits.cast(), buffer.cast(), count * ELEMENT))).cast()
    }
    unsafe extern "C" fn start_pack(splits: Handle, buffer: *const c_void, count: usize) -> Handle {
        start_unpack(splits, buffer.cast_mut(), count)
    }
    unsafe extern "C" fn size(pass: Handle) -> usize {
        (*pass.cast::<Pass>()).2
    }
    unsafe extern "C" fn pack(pass: Handle, offset: usize, into: Handle, room: usize) -> usize {
        let len = room.min(size(pass) - offset) / ELEMENT * ELEMENT;
        into.cast::<u8>().copy_from((*pass.cast::<Pass>()).1.add(offset), len);
        len
    }
    unsafe extern "C" fn unpack(
        pass: Handle,
        offset: usize,
        from: *const c_void,
        len: usize,
    ) -> Status {
        let Pass(splits, buffer, _) = *pass.cast::<Pass>();
        (*splits).update(|count| count + usize::from(!len.is_multiple_of(ELEMENT)));
        buffer.add(offset).copy_from(from.cast(), len);
        UCS_OK
    }
    unsafe extern "C" fn finish(pass: Handle) {
        drop(Box::from_raw(pass.cast::<Pass>()));
    }
    let ops = GenericOps {
        start_pack: Some(start_pack),
        start_unpack: Some(start_unpack),
        packed_size: Some(size),
        pack: Some(pack),
        unpack: Some(unpack),
        finish: Some(finish),
    };
    made(|out| ucp_dt_create_generic(&ops, bytes_of(splits) as Handle, out))
}

/// The first sends queue, since they come before the connection.
unsafe fn no_element_is_split_between_two_calls_of_unpack(path: Path) {
    let (pair, splits) = (Pair::unconnected(path, 8), Cell::new(0));
    let (generic, worker) = (typed(whole_elements(&splits)), pair.target.worker);
    for count in [400, 1, 100, 400, 2000, 4500, 15_000, 70_001] {
        let data = pattern(count * ELEMENT, 0);
        let mut rooms = vec![vec![0; data.len()]; 4];
        let mut requests = Vec::new();
        for room in &mut rooms {
            requests.push(ucp_tag_recv_nbx(worker, room.as_mut_ptr(), count, 1, 0, &generic));
            requests.push(ucp_tag_send_nbx(pair.ep, data.as_ptr(), count, 1, &generic));
        }
        requests.into_iter().for_each(|request| ok(pair.wait(request)));
        assert!(splits.get() == 0 && rooms.iter().all(|room| *room == data), "{count} elements");
    }
    ucp_dt_destroy(generic.datatype);
}
