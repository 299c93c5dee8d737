//! A sender waits for a program that is catching up, and hardly for one that isn't.

use std::time::Duration;

use ucp_core::{Tags, Transfer};
use uct_sim::Model;

use crate::support::*;

const LEN: usize = 8 << 10;
const MIB: usize = 1 << 20;

impl Pair {
    fn stored(&self) -> usize {
        self.target.worker.snapshot().unwrap().stored_bytes as usize
    }

    /// How long `act` takes in virtual time.
    fn time(&self, act: impl FnOnce()) -> Duration {
        let start = self.network.elapsed();
        act();
        self.network.elapsed() - start
    }

    fn send_tagged(&self, tag: u64, bytes: usize) -> Vec<Transfer> {
        (0..bytes / LEN)
            .map(|_| self.path.ep.start_send_tagged(tag, vec![0; LEN]).unwrap())
            .collect()
    }

    fn receive(&self, tags: impl Into<Tags>) {
        assert_eq!(self.target.worker.receive(tags, &mut [0; LEN], PATIENCE).unwrap().len, LEN);
    }
}

fn pairs() -> [Pair; 2] {
    [windows(), Model::stream()].map(|lane| Pair::new([lane]))
}

#[test]
fn a_receiver_that_is_slower_than_its_sender_stores_little_more_than_a_window() {
    for pair in pairs() {
        let (sends, mut most) = (pair.send_tagged(0, 32 * MIB), 0);
        for _ in &sends {
            pair.network.run_for(Duration::from_micros(20));
            most = pair.stored().max(most);
            pair.receive(0);
        }
        assert!((MIB..7 * MIB).contains(&most), "{most}");
    }
}

#[test]
fn so_does_the_reader_of_a_stream() {
    for pair in pairs() {
        let back = pair.target.worker.connect(pair.origin.worker.address()).unwrap();
        let _write = pair.path.ep.start_write_stream(vec![0; 32 * MIB]).unwrap();
        let (mut read, mut most) = (0, 0);
        while read < 32 * MIB {
            pair.network.run_for(Duration::from_micros(20));
            most = pair.stored().max(most);
            read += back.read_stream(&mut [0; LEN], PATIENCE).unwrap();
        }
        assert!((MIB..7 * MIB).contains(&most), "{most}");
    }
}

#[test]
fn messages_that_nobody_takes_wait_a_few_milliseconds_in_all_and_then_delay_nothing() {
    // With no shelf, of which stored messages would keep a part.
    for lane in [rings(), Model::stream()] {
        let [pair, matched] = [(); 2].map(|()| Pair::new([lane.clone()]));
        let flood = |pair: &Pair, tag| {
            pair.time(|| {
                let _sends = pair.send_tagged(tag, 32 * MIB);
                pair.path.ep.flush(PATIENCE).unwrap();
            })
        };
        let awaited = |pair: &Pair| {
            let receive = |_| pair.target.worker.start_receive(1, vec![0; LEN]);
            let _receives: Vec<_> = (0..32 * MIB / LEN).map(receive).collect();
            flood(pair, 1)
        };
        let unpaced = [(); 3].map(|()| awaited(&matched));
        let paced = [flood(&pair, 0), awaited(&pair), awaited(&pair)];
        assert!(pair.stored() >= 32 * MIB);
        // The last pause may fall to the first messages behind them.
        let [unmatched, next, later] = [0, 1, 2].map(|at| paced[at].saturating_sub(unpaced[at]));
        assert!((1..4).contains(&(unmatched + next).as_millis()), "{paced:?}, {unpaced:?}");
        assert!(later < Duration::from_micros(100), "{paced:?}, {unpaced:?}");
    }
}

#[test]
fn a_program_that_catches_up_slowly_holds_its_sender_for_20_ms_at_a_time() {
    for pair in pairs() {
        let _sends = pair.send_tagged(0, 7 * MIB);
        let mut flush = pair.path.start_flush();
        let took = pair.time(|| {
            while flush.test().is_none() {
                pair.network.run_for(Duration::from_micros(100));
                pair.receive(0);
            }
        });
        assert!((20..30).contains(&took.as_millis()), "{took:?}");
    }
}

#[test]
fn so_does_one_that_had_left_much_in_the_store() {
    for lane in [rings(), Model::stream()] {
        let pair = Pair::new([lane]);
        let _unmatched = pair.send_tagged(0, 24 * MIB);
        pair.path.ep.flush(PATIENCE).unwrap();
        let _sends = pair.send_tagged(0, 64 * MIB);
        let (mut flush, mut last, mut longest) =
            (pair.path.start_flush(), (0, pair.network.elapsed()), Duration::ZERO);
        while flush.test().is_none() {
            pair.network.run_for(Duration::from_micros(20));
            let (stored, now) = (pair.stored(), pair.network.elapsed());
            longest = longest.max(now - last.1);
            last = (stored, if stored >= last.0 { now } else { last.1 });
            pair.receive(0);
        }
        assert!((1..22).contains(&longest.as_millis()), "{longest:?}");
    }
}
