//! Whether the first operation after a poll or flush is likely to be followed by more.
//!
//! If so, sending it alone would cost as much as all the others. If not, holding it back would leave it to
//! the timer. So it takes a row of runs to predict the next, and each wrong guess doubles that row.

const FIRST_ROW: u16 = 4;

pub(super) struct RunPredictor {
    /// The link's count of pieces after the first operation of this run.
    began: u64,
    /// How many runs in a row had more than that one, and how many it takes.
    row: u16,
    needed: u16,
}

impl RunPredictor {
    pub(super) fn new() -> Self {
        Self { began: 0, row: 0, needed: FIRST_ROW }
    }

    /// Says whether more is likely to follow.
    #[inline]
    pub(super) fn begin_run(&mut self, pieces: u64) -> bool {
        self.began = pieces;
        self.row >= self.needed
    }

    #[inline]
    pub(super) fn end_run(&mut self, pieces: u64) {
        if pieces > self.began {
            self.row = self.row.saturating_add(1);
        } else if std::mem::take(&mut self.row) >= self.needed {
            self.needed = self.needed.saturating_mul(2);
        }
    }
}
