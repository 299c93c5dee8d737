//! Vectors for data that wait for the program, kept for reuse. Steady traffic then allocates nothing, and
//! the allocator doesn't give a burst's pages back only to fault them in again.

use std::{
    mem,
    time::{Duration, Instant},
};

/// The most memory that is kept for later messages, unless bursts recur.
pub(super) const MAX_SPARE_BYTES: usize = 4 << 20;
/// No vector is made with less room.
const LEAST: usize = 64;
/// The most room that is made for a length alone, before its bytes have come.
const MOST_CLAIMED: usize = 1 << 20;
/// While more is kept, a vector is freed once it has lain unused for a whole period.
const PERIOD: Duration = Duration::from_secs(1);

/// Empty vectors, by the logarithm of their room. So data get less than twice the room that they need.
///
/// A lone burst's memory goes back at once. A class that runs out within a period of freeing a vector may keep one more.
/// Only a worker that is awake ends a period, so after a long sleep a second burst may be kept as if it recurred.
pub(crate) struct Buffers {
    classes: [Class; usize::BITS as usize],
    bytes: usize,
    /// Some class has freed a vector in this period, for lack of room.
    has_freed: bool,
    /// The worker sets it when it is idle, so that no message has to read the clock.
    period_ends: Option<Instant>,
}

#[derive(Default)]
struct Class {
    spare: Vec<Vec<u8>>,
    /// How many, from the first on, have lain there since the period began.
    unused: usize,
    /// How many it may keep, even past [`MAX_SPARE_BYTES`].
    earned: usize,
    /// How many it has freed in this period for lack of room, and hasn't made again.
    freed: usize,
}

impl Default for Buffers {
    fn default() -> Self {
        let classes = std::array::from_fn(|_| Class::default());
        Self { classes, bytes: 0, has_freed: false, period_ends: None }
    }
}

impl Buffers {
    /// An empty vector for `len` bytes. It may have less room.
    #[inline]
    pub(super) fn take(&mut self, len: usize) -> Vec<u8> {
        let len = len.max(LEAST);
        self.pop_if(len.ilog2(), |room| room >= len).unwrap_or_else(|| self.take_grown_or_new(len))
    }

    #[inline]
    fn pop_if(&mut self, class: u32, fits: impl FnOnce(usize) -> bool) -> Option<Vec<u8>> {
        let class = self.classes.get_mut(class as usize)?;
        let bytes = class.spare.pop_if(|it| fits(it.capacity()))?;
        class.unused = class.unused.min(class.spare.len());
        self.bytes -= bytes.capacity();
        Some(bytes)
    }

    #[inline(always)]
    pub(crate) fn give(&mut self, mut bytes: Vec<u8>) {
        let room = bytes.capacity();
        if room < LEAST {
            return;
        }
        let class = &mut self.classes[room.ilog2() as usize];
        if self.bytes + room <= MAX_SPARE_BYTES || class.spare.len() < class.earned {
            bytes.clear();
            self.bytes += room;
            class.spare.push(bytes);
        } else {
            (class.freed, self.has_freed) = (class.freed + 1, true);
        }
    }

    #[inline(never)]
    fn take_grown_or_new(&mut self, len: usize) -> Vec<u8> {
        let (class, may_double) = (len.ilog2(), len > MOST_CLAIMED);
        if may_double && let Some(doubled) = self.pop_if(class + 1, |room| room / 2 < len) {
            return doubled;
        }
        let searched =
            self.classes.iter_mut().skip(class as usize).take(1 + usize::from(may_double));
        for class in searched.filter(|it| it.spare.is_empty() && it.freed > 0) {
            (class.freed, class.earned) = (class.freed - 1, class.earned + 1);
        }
        if !may_double {
            // The new one replaces one that is too short, so a class's room settles at its longest.
            self.pop_if(class, |_| true);
        }
        let mut bytes = Vec::new();
        // Whoever fills it meets the same failure.
        let _ = bytes.try_reserve_exact(len.min(MOST_CLAIMED));
        bytes
    }

    fn needs_period(&self) -> bool {
        self.has_freed || self.bytes > MAX_SPARE_BYTES
    }

    /// For a worker that is idle: ends the period if its time is up, and begins the next.
    #[inline]
    pub(crate) fn expire(&mut self, now: impl FnOnce() -> Instant) {
        if self.needs_period() {
            self.look_at_period(now());
        }
    }

    #[cold]
    fn look_at_period(&mut self, now: Instant) {
        if self.period_ends.take_if(|end| *end <= now).is_some() {
            self.free_unused();
        }
        if self.period_ends.is_none() && self.needs_period() {
            self.period_ends = Some(now + PERIOD);
            self.classes.iter_mut().for_each(|class| class.unused = class.spare.len());
        }
    }

    fn free_unused(&mut self) {
        self.has_freed = false;
        for Class { spare, unused, earned, freed } in &mut self.classes {
            (*earned, *freed) = (earned.saturating_sub(*unused), 0);
            if *unused > 0 {
                self.bytes -=
                    spare.drain(..mem::take(unused)).map(|it| it.capacity()).sum::<usize>();
                spare.shrink_to_fit();
            }
        }
    }

    /// When that may free memory.
    pub(crate) fn expires_at(&self) -> Option<Instant> {
        self.period_ends.filter(|_| self.bytes > MAX_SPARE_BYTES)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Stores messages of these lengths, and then receives them all. It says how many found their room.
    fn burst(buffers: &mut Buffers, lens: &[usize], now: Instant) -> usize {
        buffers.expire(|| now);
        let (mut reused, mut stored) = (0, Vec::new());
        for &len in lens {
            let (kept, mut bytes) = (buffers.bytes, buffers.take(len));
            assert!(bytes.is_empty());
            assert!((len.min(MOST_CLAIMED)..2 * len.max(LEAST)).contains(&bytes.capacity()));
            reused += usize::from(buffers.bytes + bytes.capacity() == kept);
            if bytes.capacity() < len {
                bytes.reserve(len.next_power_of_two());
            }
            bytes.push(1);
            stored.push(bytes);
        }
        stored.into_iter().for_each(|it| buffers.give(it));
        buffers.expire(|| now);
        let kept = buffers.classes.iter().flat_map(|it| &it.spare).map(Vec::capacity);
        assert_eq!(kept.sum::<usize>(), buffers.bytes);
        reused
    }

    #[test]
    fn little_is_kept_of_bursts_that_are_far_apart() {
        let (mut buffers, mut random) = (Buffers::default(), fastrand::Rng::with_seed(1));
        let start = Instant::now();
        for round in 0..50 {
            let lens = [(); 80].map(|()| random.usize(..=4 * MOST_CLAIMED) >> random.u8(..20));
            burst(&mut buffers, &lens, start + round * PERIOD);
            assert!((1..=MAX_SPARE_BYTES).contains(&buffers.bytes));
            assert_eq!(buffers.expires_at(), None);
        }
        assert_eq!(buffers.take(usize::MAX).capacity(), MOST_CLAIMED);
    }

    #[test]
    fn long_messages_of_several_lengths_leave_each_others_room_alone() {
        let (mut buffers, now) = (Buffers::default(), Instant::now());
        let mut round = || [3, 4, 6, 8].map(|halves| burst(&mut buffers, &[halves << 19], now));
        assert_eq!([(); 3].map(|()| round())[2], [1; 4]);
    }

    #[test]
    fn vectors_that_nobody_takes_never_pile_up_beside_those_that_nobody_gives_back() {
        for (given, taken) in [(1000, 60_000), (40_000, 60_000), (4 << 20, 3 << 19)] {
            let mut buffers = Buffers::default();
            for _ in 0..10_000 {
                (0..3).for_each(|_| buffers.give(Vec::with_capacity(given)));
                drop(buffers.take(taken));
            }
            assert!(buffers.bytes <= 4 * MAX_SPARE_BYTES, "{} bytes of {given}", buffers.bytes);
        }
    }

    #[test]
    fn bursts_that_recur_keep_their_room_until_it_lies_unused() {
        let kinds = [vec![30_000; 500], vec![5 << 20], vec![16 << 20; 3], vec![3000; 3000]];
        let (mut buffers, mut now) = (Buffers::default(), Instant::now());
        for lens in kinds {
            let reused = [(); 12].map(|()| {
                now += PERIOD * 4 / 10;
                burst(&mut buffers, &lens, now)
            });
            assert!(reused[0] == 0 && reused[3..].iter().all(|&it| it == lens.len()), "{reused:?}");
            // So nothing is left of the kind before.
            assert!(buffers.bytes <= lens.iter().map(|it| it.next_power_of_two()).sum());
        }
        while let Some(due) = buffers.expires_at() {
            assert!(due <= now + 2 * PERIOD);
            burst(&mut buffers, &[3000], due - PERIOD / 2);
            buffers.expire(|| due);
        }
        assert_eq!(buffers.bytes, 3000);
    }
}
