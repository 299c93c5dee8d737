//! Flushes for transports whose operations complete out of order.

use std::collections::VecDeque;

use crate::{Flush, Token};

/// Tells when a flush is done, whatever the order in which operations complete.
///
/// A count of outstanding operations can't: under steady traffic it never reaches zero. Here each
/// operation joins the open group, and a flush closes that group and opens the next. A flush is done
/// once its group and all earlier ones are empty, so flushes finish in order and later operations
/// don't hold them up. Every call takes constant time, and memory grows only with the number of
/// flushes outstanding at once.
///
/// `T` is what names a flush.
///
/// ```
/// use uct_core::{Flush, FlushGroups, Token};
///
/// let mut groups = FlushGroups::default();
/// let earlier = groups.join();
/// assert_eq!(groups.close(Token(7)), Flush::InFlight);
/// let _later = groups.join();
/// assert_eq!(groups.pop_finished(), None);
/// groups.leave(earlier);
/// assert_eq!(groups.pop_finished(), Some(Token(7)));
/// ```
#[derive(Debug)]
pub struct FlushGroups<T = Token> {
    /// Oldest first, each with how many members it still has.
    closed: VecDeque<(usize, T)>,
    /// The number of the oldest group. The open one's is this plus `closed.len()`.
    oldest: u64,
    open_members: usize,
}

/// An operation's place in its group. Keep it with the operation, for [`FlushGroups::leave`].
#[derive(Debug, PartialEq, Eq)]
#[must_use = "later flushes never finish unless this is given to `leave`"]
pub struct Membership(u64);

impl<T> Default for FlushGroups<T> {
    fn default() -> Self {
        Self { closed: VecDeque::new(), oldest: 0, open_members: 0 }
    }
}

impl<T> FlushGroups<T> {
    /// Counts an operation that has been posted.
    #[inline]
    pub fn join(&mut self) -> Membership {
        self.open_members += 1;
        Membership(self.oldest + self.closed.len() as u64)
    }

    /// Counts an operation as done. Report its own token first, and then what
    /// [`pop_finished`](Self::pop_finished) yields.
    ///
    /// # Panics
    ///
    /// It may, if the membership is of another `FlushGroups`.
    #[inline]
    pub fn leave(&mut self, membership: Membership) {
        let position = membership.0.wrapping_sub(self.oldest) as usize;
        let members = match self.closed.get_mut(position) {
            Some((members, _)) => members,
            None => &mut self.open_members,
        };
        *members = members.checked_sub(1).expect("the membership is of other flush groups");
    }

    /// Starts a flush of the operations that have joined so far. After [`Flush::Done`] it is
    /// forgotten; after [`Flush::InFlight`], [`pop_finished`](Self::pop_finished) yields it once.
    #[inline]
    pub fn close(&mut self, flush: T) -> Flush {
        if self.is_idle() {
            return Flush::Done;
        }
        self.closed.push_back((std::mem::take(&mut self.open_members), flush));
        Flush::InFlight
    }

    /// Takes the oldest flush, if it is done. Call it until it returns `None`.
    #[inline]
    pub fn pop_finished(&mut self) -> Option<T> {
        let (_, flush) = self.closed.pop_front_if(|(members, _)| *members == 0)?;
        self.oldest += 1;
        Some(flush)
    }

    /// Whether no operation is outstanding, and no flush is left to take.
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.open_members == 0 && self.closed.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flush_finishes_exactly_when_the_operations_before_it_have() {
        for seed in 0..300 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut groups = FlushGroups::default();
            // The model: operations and flushes, each named by the step that started it.
            let mut operations = Vec::new();
            let mut flushes = VecDeque::new();
            for step in 0..400 {
                match random.u8(..8) {
                    0..=1 => operations.push((step, groups.join())),
                    2..=4 if !operations.is_empty() => {
                        groups.leave(operations.swap_remove(random.usize(..operations.len())).1);
                    }
                    5 if operations.is_empty() && flushes.is_empty() => {
                        assert_eq!(groups.close(step), Flush::Done, "seed {seed}");
                    }
                    5 => {
                        assert_eq!(groups.close(step), Flush::InFlight, "seed {seed}");
                        flushes.push_back(step);
                    }
                    _ => {
                        let due = flushes.pop_front_if(|f| operations.iter().all(|op| op.0 > *f));
                        assert_eq!(groups.pop_finished(), due, "seed {seed}");
                    }
                }
                let idle = operations.is_empty() && flushes.is_empty();
                assert_eq!(groups.is_idle(), idle, "seed {seed}");
            }
        }
    }

    #[test]
    fn flushes_behind_one_slow_operation_all_finish_in_order() {
        let mut groups = FlushGroups::default();
        let slow = groups.join();
        for flush in 0..100_000 {
            let quick = groups.join();
            assert_eq!(groups.close(flush), Flush::InFlight);
            groups.leave(quick);
            assert_eq!(groups.pop_finished(), None);
        }
        groups.leave(slow);
        assert!(std::iter::from_fn(|| groups.pop_finished()).eq(0..100_000));
    }

    #[test]
    fn steady_traffic_takes_no_more_memory() {
        let mut groups = FlushGroups::default();
        let mut previous = groups.join();
        let mut capacity = None;
        for flush in 0..10_000 {
            assert_eq!(groups.close(flush), Flush::InFlight);
            let next = groups.join();
            groups.leave(std::mem::replace(&mut previous, next));
            assert_eq!(groups.pop_finished(), Some(flush));
            assert_eq!(*capacity.get_or_insert(groups.closed.capacity()), groups.closed.capacity());
        }
    }
}
