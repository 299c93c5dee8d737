//! Memory handles that are exported and imported. An importer has a mapping of its own, so that even
//! in one process it finds the bytes at other addresses than the exporter.

use std::slice;

use super::{datatypes::low_bytes, fixture::*};

tests! {
    once: [
        only_shared_memory_that_can_be_written_is_exported,
        an_import_that_cannot_work_says_why,
        an_empty_handle_is_exported_and_imported,
    ],
    served: [
        an_importer_moves_the_exporters_bytes,
        an_importers_peer_reaches_the_exporters_memory,
        an_imported_handle_must_hold_the_buffer,
    ],
}

unsafe fn export(memory: &Memory) -> Result<Vec<u8>, Status> {
    let (field_mask, flags) = (UCP_MEMH_PACK_PARAM_FIELD_FLAGS, UCP_MEMH_PACK_FLAG_EXPORT);
    let (mut start, mut len) = (null_mut(), 0);
    match ucp_memh_pack(memory.handle, &MemhPackParams { field_mask, flags }, &mut start, &mut len)
    {
        UCS_OK => {}
        status => return Err(status),
    }
    let exported = slice::from_raw_parts(start, len).to_vec();
    ucp_memh_buffer_release(start, null_mut());
    Ok(exported)
}

unsafe fn importing(exported: &[u8]) -> MemMapParams {
    let field_mask = UCP_MEM_MAP_PARAM_FIELD_EXPORTED_MEMH_BUFFER;
    c!(MemMapParams { field_mask, exported_memh_buffer: exported.as_ptr().cast() })
}

/// A pair whose origin has imported a third context's memory, and whose target hasn't shared memory
/// if the path is TCP.
struct Trio {
    imported: Memory,
    exported: Memory,
    pair: Pair,
    _exporter: Node,
}

impl Trio {
    unsafe fn new(path: Path) -> Self {
        let settings = &[("TLS", "shm,tcp"), ("RUCX_PROGRESS_THREAD", "off")];
        let (origin, target) = (Node::new(Setup { settings, ..path.into() }), Node::new(path));
        let (pair, exporter) = (Pair::between(origin, target, path, 64), Node::new(Path::Mapped));
        let exported = Memory::new(&exporter, Path::Mapped, 4096);
        let imported = Memory::map(&pair.origin, &importing(&export(&exported).unwrap()));
        assert_eq!((imported.start, imported.len), (exported.start, exported.len));
        Self { imported, exported, pair, _exporter: exporter }
    }

    /// Runs `body` while any use of the exporter's addresses as this process's would crash.
    unsafe fn apart(&self, body: impl FnOnce()) {
        let (start, len) = (self.exported.start.cast(), self.exported.len);
        assert_eq!(libc::mprotect(start, len, libc::PROT_NONE), 0);
        body();
        assert_eq!(libc::mprotect(start, len, libc::PROT_READ | libc::PROT_WRITE), 0);
    }

    fn with_handle(&self, param: &RequestParam) -> RequestParam {
        let op_attr_mask = param.op_attr_mask | UCP_OP_ATTR_FIELD_MEMH;
        RequestParam { op_attr_mask, memh: self.imported.handle, ..*param }
    }
}

unsafe fn an_importer_moves_the_exporters_bytes(path: Path) {
    let trio = Trio::new(path);
    let (pair, start, param) = (&trio.pair, trio.exported.start, &trio.with_handle(PLAIN));
    let (ep, key, mut got) = (pair.ep, pair.key, [0_u8; 8]);
    let pieces = [4, 0].map(|at| Iov { buffer: start.add(at), length: 4 });
    let back = pair.target.connect(&pair.origin.address());
    trio.exported.write(0, b"exported");
    trio.apart(|| {
        ok(pair.wait(ucp_put_nbx(ep, start, 8, pair.at(0), key, param)));
        let iov = &trio.with_handle(&typed(UCP_DATATYPE_IOV));
        ok(pair.wait(ucp_put_nbx(ep, bytes_of(&pieces), 2, pair.at(8), key, iov)));
        ok(pair.wait(ucp_get_nbx(ep, start.add(100), 16, pair.at(0), key, param)));

        let local = c!(LocalSgl {
            field_mask: UCP_DT_LOCAL_SGL_FIELD_BUFFERS
                | UCP_DT_LOCAL_SGL_FIELD_LENGTHS
                | UCP_DT_LOCAL_SGL_FIELD_MEMHS,
            buffers: &start,
            lengths: &6,
            memhs: &trio.imported.handle,
        });
        let (addresses, keys) = ([pair.at(16)], [key]);
        let remote = remote_list(&addresses, &[6], &keys);
        ok(pair.wait(ucp_put_nbx(ep, bytes_of(&local), 1, 0, null_mut(), &listed(&remote, 1))));

        ok(pair.wait(ucp_tag_send_nbx(ep, start, 8, 1, param)));
        ok(pair.wait(ucp_tag_recv_nbx(pair.target.worker, room_of(&mut got), 8, 1, !0, PLAIN)));
        ok(pair.wait(ucp_tag_send_nbx(back, b"answer".as_ptr(), 6, 2, PLAIN)));
        ok(pair.wait(ucp_tag_recv_nbx(pair.origin.worker, start.add(200), 6, 2, !0, param)));
        pair.flush();
    });
    assert!(pair.memory.has(0, b"exportedrtedexpoexport") && got == *b"exported");
    assert!(trio.exported.has(100, b"exportedrtedexpo") && trio.exported.has(200, b"answer"));
}

unsafe fn an_importers_peer_reaches_the_exporters_memory(path: Path) {
    let trio = Trio::new(path);
    let (pair, at) = (&trio.pair, trio.exported.at(16));
    let back = pair.target.connect(&pair.origin.address());
    let key = Key::new(back, &trio.imported.packed_key());
    trio.apart(|| {
        ok(pair.wait(ucp_put_nbx(back, bytes_of(&7_u64), 8, at, key.0, PLAIN)));
        ok(ucp_atomic_add64(back, 2, at, key.0));
        ok(pair.wait(ucp_ep_flush_nbx(back, PLAIN)));
    });
    assert_eq!(trio.exported.word(16), 9);
}

unsafe fn an_imported_handle_must_hold_the_buffer(path: Path) {
    let trio = Trio::new(path);
    let (pair, start, open) = (&trio.pair, trio.exported.start, Default::default());
    let (plain, generic) = (trio.with_handle(PLAIN), trio.with_handle(&typed(low_bytes(&open))));
    for (offset, param) in [(-1, &plain), (4089, &plain), (0, &generic)] {
        let buffer = start.wrapping_offset(offset);
        let refused = [
            ucp_put_nbx(pair.ep, buffer, 8, pair.at(0), pair.key, param),
            ucp_tag_send_nbx(pair.ep, buffer, 8, 1, param),
            ucp_am_send_nbx(pair.ep, 1, null(), 0, buffer, 8, param),
            ucp_stream_send_nbx(pair.ep, buffer, 8, param),
        ];
        assert_eq!(refused.map(status_of), [UCS_ERR_INVALID_PARAM; 4]);
    }
    ucp_dt_destroy(generic.datatype);
}

unsafe fn only_shared_memory_that_can_be_written_is_exported() {
    let (node, remote) = (Node::new(Path::Mapped), Node::new(Path::Tcp));
    let mut read_only = mapping(null_mut(), 8, UCP_MEM_MAP_ALLOCATE);
    read_only.field_mask |= UCP_MEM_MAP_PARAM_FIELD_PROT;
    read_only.prot = UCP_MEM_MAP_PROT_REMOTE_READ;
    for memory in [
        Memory::new(&node, Path::Heap, 8),
        Memory::new(&remote, Path::Mapped, 8),
        Memory::map(&node, &read_only),
    ] {
        assert_eq!(export(&memory), Err(UCS_ERR_UNSUPPORTED));
    }
}

unsafe fn an_import_that_cannot_work_says_why() {
    let (node, remote, mut handle) = (Node::new(Path::Mapped), Node::new(Path::Tcp), null_mut());
    let memory = Memory::new(&node, Path::Mapped, 8);
    let (exported, address) = (export(&memory).unwrap(), node.address());
    let mut allocating = importing(&exported);
    allocating.field_mask |= UCP_MEM_MAP_PARAM_FIELD_FLAGS;
    allocating.flags = UCP_MEM_MAP_ALLOCATE;
    let mut map = |node: &Node, params| ucp_mem_map(node.context, &params, &mut handle);
    assert_eq!(map(&node, allocating), UCS_ERR_INVALID_PARAM);
    assert_eq!(map(&node, importing(&address)), UCS_ERR_INVALID_PARAM);
    assert_eq!(map(&remote, importing(&exported)), UCS_ERR_UNREACHABLE);
    drop(memory);
    assert_eq!(map(&node, importing(&exported)), UCS_ERR_INVALID_ADDR);
    assert!(handle.is_null());
}

unsafe fn an_empty_handle_is_exported_and_imported() {
    let node = Node::new(Path::Tcp);
    let exported = export(&Memory::map(&node, &mapping(null_mut(), 0, 0))).unwrap();
    let imported = Memory::map(&node, &importing(&exported));
    assert_eq!((imported.start, imported.len), (null_mut(), 0));
}
