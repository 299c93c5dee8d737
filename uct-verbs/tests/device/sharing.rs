//! Two workers that connect to each other, and so share one queue pair.

use uct_core::{ConnId, Header, InboundId, Route, conformance::Event};
use uct_verbs::Config;

use crate::support::{Memory, Twin, Worker, domains, eventually, pinned_bytes};

/// Progresses both until `done` holds.
#[track_caller]
fn both(workers: &mut [Worker; 2], mut done: impl FnMut(&mut [Worker; 2]) -> bool) {
    eventually(|| {
        while workers.iter_mut().map(Worker::progress).sum::<usize>() > 0 {}
        done(workers)
    });
}

fn inbound(worker: &Worker) -> Option<InboundId> {
    worker.log.events().iter().find_map(|event| match event {
        Event::Accepted(inbound) => Some(*inbound),
        _ => None,
    })
}

fn connect_both(workers: &mut [Worker; 2], at_once: bool) -> [ConnId; 2] {
    let addresses = [workers[1].address(), workers[0].address()];
    let conns = [0, 1].map(|side| match at_once {
        true => workers[side].dial(&addresses[side]).unwrap(),
        false => workers[side].connect(&addresses[side]).unwrap(),
    });
    both(workers, |workers| (0..2).all(|side| workers[side].heard(&Event::Connected(conns[side]))));
    conns
}

#[test]
#[ignore = "needs an RDMA device"]
fn two_workers_that_dial_each_other_in_turn_or_at_once_take_one_queue_pair() {
    Twin::run(|| {
        // Each end of a queue pair then pins buffers, by which it can be counted.
        let domains = domains(&Config::default().without_shared_receives());
        let open = || domains.each_ref().map(|domain| Worker::open(&**domain));
        let (mut one_way, mut all) = (open(), Vec::new());
        let (before, address) = (pinned_bytes(), one_way[1].address());
        one_way[0].connect(&address).unwrap();
        let one_pair = pinned_bytes() - before;
        for at_once in [false, true, true, true, true] {
            let mut workers = open();
            let before = pinned_bytes();
            connect_both(&mut workers, at_once);
            eventually(|| pinned_bytes() - before == one_pair);
            all.push(workers);
        }
    });
}

#[test]
#[ignore = "needs an RDMA device"]
fn messages_and_replies_pass_both_ways_and_either_connection_outlives_the_other() {
    const COUNT: u64 = 100;
    let domains = domains(&Config::default());
    for (leaver, is_evicted) in [(0, false), (1, false), (0, true), (1, true)] {
        let mut workers = domains.each_ref().map(|domain| Worker::open(&**domain));
        let conns = connect_both(&mut workers, false);
        let (mut sent, mut replied) = ([0; 2], [0; 2]);
        let numbers = |worker: &Worker, route| -> Vec<_> {
            worker.log.received(route).map(|(header, _)| header.arg).collect()
        };
        both(&mut workers, |workers| {
            for (side, worker) in workers.iter_mut().enumerate() {
                let (to, transport) = (inbound(worker), &mut worker.transport);
                let is_taken = |post| post == Ok(uct_core::Post::Accepted);
                let (header, body) = (|arg| Header { tag: 0, arg }, [3; 200]);
                while sent[side] < COUNT
                    && is_taken(transport.send(conns[side], header(sent[side]), body[..].into()))
                {
                    sent[side] += 1;
                }
                while let Some(to) = to.filter(|_| replied[side] < COUNT)
                    && is_taken(transport.reply(to, header(replied[side]), body[..].into()))
                {
                    replied[side] += 1;
                }
            }
            (0..2).all(|side| {
                numbers(&workers[side], Route::Outgoing(conns[side])).len() as u64 == COUNT
            }) && workers
                .iter()
                .all(|it| numbers(it, Route::Incoming(inbound(it).unwrap())).len() as u64 == COUNT)
        });
        for (worker, conn) in workers.iter().zip(conns) {
            for route in [Route::Outgoing(conn), Route::Incoming(inbound(worker).unwrap())] {
                assert!(numbers(worker, route).into_iter().eq(0..COUNT));
            }
        }

        let stayer = 1 - leaver;
        let from_leaver = inbound(&workers[stayer]).unwrap();
        if is_evicted {
            workers[stayer].transport.evict(from_leaver);
            let has_failed =
                |it: &Event| matches!(it, Event::Failed(conn, _) if *conn == conns[leaver]);
            both(&mut workers, |workers| workers[leaver].log.events().iter().any(has_failed));
        }
        workers[leaver].disconnect(conns[leaver]);
        both(&mut workers, |workers| {
            is_evicted || workers[stayer].heard(&Event::Lost(from_leaver))
        });
        let memory = Memory::new(&*domains[leaver], 8);
        workers[stayer].assert_works(conns[stayer], &memory, memory.key(&*domains[stayer]));
        workers[stayer].disconnect(conns[stayer]);
        let lost = Event::Lost(inbound(&workers[leaver]).unwrap());
        both(&mut workers, |workers| workers[leaver].heard(&lost));
    }
}
