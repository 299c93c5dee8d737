//! A hash table spread over the ranks, with no locks: a compare-swap claims a bucket.
//!
//! All ranks count the same keys at once, so they race for the same buckets.
//!
//! ```sh
//! cargo build --release --examples && mpiexec -n 4 target/release/examples/hash_table
//! ```

use std::time::Duration;

use rucx::{AtomicOp, Endpoint, Error, ErrorKind, Job, RemoteKey, Result, Rights};

const PATIENCE: Duration = Duration::from_secs(60);
const KEYS: u64 = 500;
const BUCKETS_PER_RANK: usize = 1024;
/// A bucket is a key, or `EMPTY`, and then a count.
const BUCKET: usize = 16;
const COUNT: usize = 8;
const EMPTY: u64 = 0;

struct Table {
    shards: Vec<(Endpoint, RemoteKey)>,
}

impl Table {
    /// The buckets that may hold `key`, in the order to try them.
    fn probes(&self, key: u64) -> impl Iterator<Item = (&Endpoint, &RemoteKey, usize)> {
        let buckets = self.shards.len() * BUCKETS_PER_RANK;
        let hash = (key.wrapping_mul(key ^ 0x9e37_79b9_7f4a_7c15) >> 32) as usize;
        (hash..hash + buckets).map(move |probe| {
            let (endpoint, shard) = &self.shards[probe % buckets / BUCKETS_PER_RANK];
            (endpoint, shard, probe % BUCKETS_PER_RANK * BUCKET)
        })
    }

    /// Adds to the key's count, and says whether the key is new.
    fn add(&self, key: u64, amount: u64) -> Result<bool> {
        for (endpoint, shard, bucket) in self.probes(key) {
            let claim = AtomicOp::CompareSwap { expected: EMPTY, new: key };
            let owner = endpoint.fetch(claim, shard, bucket, PATIENCE)?;
            if owner == EMPTY || owner == key {
                endpoint.atomic(AtomicOp::Add(amount), shard, bucket + COUNT, PATIENCE)?;
                return Ok(owner == EMPTY);
            }
        }
        Err(Error::new(ErrorKind::LimitExceeded, "the table is full"))
    }

    fn count(&self, key: u64) -> Result<Option<u64>> {
        for (endpoint, shard, bucket) in self.probes(key) {
            let mut words = [[0; 8]; 2];
            endpoint.get(words.as_flattened_mut(), shard, bucket, PATIENCE)?;
            match words.map(u64::from_ne_bytes) {
                [EMPTY, _] => break,
                [owner, count] if owner == key => return Ok(Some(count)),
                _ => {}
            }
        }
        Ok(None)
    }
}

fn main() -> Result<()> {
    let mut job = Job::join()?;
    let context = rucx::init()?;
    let worker = context.worker()?;
    let shard = context.allocate(BUCKETS_PER_RANK * BUCKET, Rights::ALL)?;
    job.serve(&worker);

    let addresses = job.exchange(worker.address(), PATIENCE)?;
    let keys = job.exchange(shard.key(), PATIENCE)?;
    let shards = (addresses.iter().zip(&keys))
        .map(|(address, key)| Ok((worker.connect(address)?, context.unpack_key(key)?)));
    let table = Table { shards: shards.collect::<Result<_>>()? };

    let mut claimed = 0;
    for key in 1..=KEYS {
        claimed += u64::from(table.add(key, key)?);
    }
    worker.flush(PATIENCE)?;

    // Once every rank has flushed, each key has been claimed once and counted by all.
    let claims = job.exchange(&claimed.to_le_bytes(), PATIENCE)?.concat();
    let claims: Vec<_> = claims.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect();
    assert_eq!(claims.iter().sum::<u64>(), KEYS);
    for key in 1..=KEYS {
        assert_eq!(table.count(key)?, Some(key * job.size() as u64));
    }
    assert_eq!(table.count(KEYS + 1)?, None);
    if job.rank() == 0 {
        println!("{} ranks counted {KEYS} keys exactly; each claimed {claims:?}", job.size());
    }
    job.finish(PATIENCE)
}
