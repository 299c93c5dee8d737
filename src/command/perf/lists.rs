//! Puts and gets whose every operation is a list of scattered blocks.

use std::sync::Arc;

use rucx::{Block, Region, RemoteKey, Rights};

use super::{
    PATIENCE, Result,
    measure::Workload,
    options::{Memory, Test},
    origin::Origin,
    protocol::{self, Pattern, Request},
};

/// Every list is the same, and covers both regions.
pub(super) struct Lists {
    test: Test,
    pub(super) key: RemoteKey,
    local: Arc<Region>,
    blocks: Vec<Block>,
    /// What the target's region holds after a list.
    pattern: Pattern,
}

impl Lists {
    pub(super) fn new(
        origin: &mut Origin,
        test: Test,
        memory: Memory,
        count: usize,
        len: usize,
    ) -> Result<Self> {
        // The even places downward, and then the odd ones, so that no block follows its neighbour.
        let places = [0, 1].into_iter().flat_map(|first| (first..count).step_by(2).rev());
        let block = |(index, place)| Block { local: index * len, remote: place * len, len };
        let pattern = Pattern { seed: 1, len: count * len };
        let local = Arc::new(origin.worker.context().allocate(pattern.len, Rights::NONE)?);
        let (key, blocks) = (origin.region(memory, pattern)?, places.enumerate().map(block));
        let mut lists = Self { test, key, local, blocks: blocks.collect(), pattern };
        lists.refill().map(|()| lists)
    }

    fn is_put(&self) -> bool {
        matches!(self.test, Test::PutLatency | Test::PutBandwidth)
    }

    /// The pattern, as the local region has it.
    fn gathered(&self) -> Result<Vec<u8>> {
        let bytes = self.pattern.bytes()?;
        Ok(Vec::from_iter(self.blocks.iter().map(|it| &bytes[it.remote..][..it.len])).concat())
    }

    /// Makes the two regions differ.
    fn refill(&mut self) -> Result<()> {
        self.pattern.seed += u64::from(self.is_put());
        let bytes = if self.is_put() { self.gathered()? } else { vec![0; self.pattern.len] };
        Ok(self.local.write(0, &bytes)?)
    }
}

impl Workload for Lists {
    fn is_stream(&self) -> bool {
        self.test.is_stream()
    }

    fn run(&mut self, origin: &mut Origin, count: u64) -> Result<()> {
        let (endpoint, Self { local, key, .. }) = (&origin.endpoint, &*self);
        for left in (0..count).rev() {
            let blocks = self.blocks.iter().copied();
            // The flush covers it, and reports its failure.
            drop(match self.is_put() {
                true => endpoint.start_put_list(local, blocks, key, None)?,
                false => endpoint.start_get_list(local, blocks, key, None)?,
            });
            if left == 0 || !self.test.is_stream() {
                endpoint.flush(PATIENCE)?;
            }
        }
        Ok(())
    }

    fn check_round(&mut self, origin: &mut Origin) -> Result<()> {
        match self.is_put() {
            true => origin.ask(Request::Check(self.pattern), &[]).map(drop)?,
            false => protocol::compare_region(&self.local, 0, &self.gathered()?)?,
        }
        self.refill()
    }
}
