//! Large transfers, and local buffers of every kind.
#![expect(unsafe_code, reason = "makes pages read-only")]

use uct_core::{Atomic, AtomicKind, ErrorKind, Lend, Rights, Token, Width};
use uct_verbs::Config;

use crate::support::{MIB, Memory, Rig, Way, pattern};

#[test]
#[ignore = "needs an RDMA device"]
fn sixty_four_mebibytes_go_and_return_while_the_target_never_progresses() {
    let mut rig = Rig::new(&Config::default(), 64 * MIB);
    let bytes = pattern(64 * MIB);
    let source = Memory::new(&*rig.domains[0], bytes.len()).filled(&bytes);
    // This one is pinned piece by piece, for the operations alone.
    let back = Memory::unregistered(bytes.len());
    rig.origin.transfer(rig.conn, Way::Put, &source, rig.key);
    rig.origin.transfer(rig.conn, Way::Get, &back, rig.key);
    rig.origin.flush(rig.conn).unwrap();
    assert!(rig.memory.bytes() == bytes && back.bytes() == bytes);
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_small_loan_is_taken_only_while_a_registration_holds_all_of_it() {
    let mut rig = Rig::new(&Config::default(), 16384);
    let mut local = Memory::unregistered(16384).filled(&pattern(16384));
    let (conn, key) = (rig.conn, rig.key);
    let lend = |rig: &mut Rig, local: &Memory, offset| {
        let lent =
            rig.origin.transport.put_zero_copy(conn, local.lend(offset, 4096), key, Token(0));
        rig.origin.flush(conn).unwrap();
        lent.unwrap()
    };
    assert_eq!(lend(&mut rig, &local, 100), Lend::Declined);
    let first_half = local.pages.memory().chunk(0, 8192);
    // SAFETY: the registration is dropped before the pages.
    local.registration = unsafe { rig.domains[0].register(first_half, Rights::NONE).unwrap() };
    assert_eq!(lend(&mut rig, &local, 4096), Lend::Accepted);
    assert_eq!(rig.memory.bytes()[..4096], local.bytes()[4096..8192]);
    assert_eq!(lend(&mut rig, &local, 4097), Lend::Declined);
    local.registration = None;
    assert_eq!(lend(&mut rig, &local, 4096), Lend::Declined);
}

#[test]
#[ignore = "needs an RDMA device"]
fn read_only_pages_can_be_read_by_peers_and_put_from_but_not_got_into() {
    let mut rig = Rig::new(&Config::default(), 4096);
    let bytes = pattern(4096);
    let read_only = |side: usize, rights| {
        let memory = Memory::unregistered(4096).filled(&bytes);
        let start = memory.pages.memory().as_ptr().cast();
        // SAFETY: the pages are this test's, and it doesn't write to them again.
        assert_eq!(unsafe { libc::mprotect(start, 4096, libc::PROT_READ) }, 0);
        memory.register(&*rig.domains[side], rights)
    };
    assert_eq!(read_only(1, Rights::WRITE).err().unwrap().kind(), ErrorKind::Io);
    let (local, remote) =
        (read_only(0, Rights::NONE).unwrap(), read_only(1, Rights::READ).unwrap());

    let back = Memory::new(&*rig.domains[0], 4096);
    rig.origin.transfer(rig.conn, Way::Put, &local, rig.key);
    rig.origin.transfer(rig.conn, Way::Get, &back, remote.key(&*rig.domains[0]));
    rig.origin.flush(rig.conn).unwrap();
    assert!(rig.memory.bytes() == bytes && back.bytes() == bytes);
    let lent = rig.origin.transport.get_zero_copy(rig.conn, local.lend(0, 4096), rig.key, Token(0));
    assert_eq!(lent, Ok(Lend::Declined));
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_bad_key_is_named_as_the_cause_and_its_buffers_come_back() {
    let mut rig = Rig::new(&Config::default(), 8192);
    let revoked = Memory::new(&*rig.domains[1], 8192).key(&*rig.domains[0]);
    // Together these hold more bounce buffers than there are.
    for _ in 0..10 {
        let conn = rig.origin.connect(&rig.target.address()).unwrap();
        for _ in 0..40 {
            let _ = rig.origin.transport.put_buffered(conn, [1; 8192][..].into(), revoked);
        }
        let error = rig.origin.flush(conn).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::PermissionDenied, "{error}");
        assert!(error.to_string().contains("refused a key"), "{error}");
        assert!(error.to_string().contains(rig.domains[0].device()), "{error}");
    }
    rig.origin.put(rig.conn, &[2; 8192], rig.key);
    rig.origin.flush(rig.conn).unwrap();
    assert_eq!(rig.memory.bytes(), [2; 8192]);
}

/// Soft-RoCE's provider refuses a misaligned atomic as it is posted. An adapter fails it later.
#[test]
#[ignore = "needs an RDMA device"]
fn a_request_that_is_refused_fails_the_flush_and_nothing_overtakes_it() {
    for batching in [false, true] {
        let mut rig = Rig::new(&Config::default().batching(batching), 24);
        let (conn, add) = (rig.conn, Atomic::new(AtomicKind::Add, Width::U64, 1, 0));
        rig.origin.insist(|transport| transport.atomic(conn, add, rig.key.at(9), None));
        rig.origin.put(conn, &[1; 8], rig.key);
        let flush = rig.origin.start_flush(conn).unwrap().unwrap();
        // So that whatever can complete has, before the origin looks.
        std::thread::sleep(std::time::Duration::from_millis(200));
        let error = rig.origin.outcome(conn, &flush).unwrap_err();
        assert!(error.to_string().contains(rig.domains[0].device()), "{error}");
        assert_eq!(rig.memory.bytes(), [0; 24]);
    }
}
