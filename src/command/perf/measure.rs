//! Times a workload in batches, and keeps its checks out of the time.

use std::time::{Duration, Instant};

use hdrhistogram::Histogram;

use super::{Result, options::Length, origin::Origin};

/// A batch this long makes the two readings of the clock a small part of it.
const LATENCY_BATCH: Duration = Duration::from_micros(2);
/// A stream this long makes its closing flush a small part of it.
const STREAM_BATCH: Duration = Duration::from_millis(2);
/// How often the target checks, and the progress bar moves.
const ROUND: Duration = Duration::from_millis(100);
const WARM_UP: Duration = Duration::from_millis(20);
const PICOSECONDS: f64 = 1e3;

/// Operations of one kind and size. Only [`run`](Self::run) is timed.
pub(super) trait Workload {
    /// Whether a batch is a stream that ends in a flush, and so should last longer.
    fn is_stream(&self) -> bool {
        false
    }

    fn max_batch(&self) -> u64 {
        1 << 20
    }

    /// Runs a batch, or a window of it, to completion.
    fn run(&mut self, origin: &mut Origin, count: u64) -> Result<()>;

    /// Checks what a batch left here.
    fn check_batch(&mut self, _count: u64) -> Result<()> {
        Ok(())
    }

    /// Has the target check what the batches since the last such check left there.
    fn check_round(&mut self, _origin: &mut Origin) -> Result<()> {
        Ok(())
    }
}

pub(super) struct Timing {
    pub(super) operations: u64,
    pub(super) batch: u64,
    /// Summed over the threads.
    elapsed: Duration,
    threads: u32,
    /// For each batch, the picoseconds per operation.
    samples: Histogram<u64>,
}

impl Timing {
    fn new(batch: u64) -> Self {
        let samples = Histogram::new(3).expect("three digits are within what it offers");
        Self { operations: 0, batch, elapsed: Duration::ZERO, threads: 1, samples }
    }

    fn record(&mut self, count: u64, time: Duration) {
        (self.operations, self.elapsed) = (self.operations + count, self.elapsed + time);
        let each = time.as_nanos() as f64 * PICOSECONDS / count as f64;
        self.samples.record(each as u64).expect("the histogram grows as needed");
    }

    /// Takes in what another thread did meanwhile.
    pub(super) fn merge(&mut self, other: &Self) {
        self.operations += other.operations;
        self.elapsed += other.elapsed;
        self.threads += other.threads;
        self.samples.add(&other.samples).expect("the histogram grows as needed");
    }

    /// How long a thread took, on average.
    pub(super) fn seconds(&self) -> f64 {
        self.elapsed.as_secs_f64() / f64::from(self.threads)
    }

    pub(super) fn mean_nanoseconds(&self) -> f64 {
        self.elapsed.as_nanos() as f64 / self.operations as f64
    }

    /// The nanoseconds per operation that this share of the batches stayed within.
    pub(super) fn quantile(&self, share: f64) -> f64 {
        self.samples.value_at_quantile(share) as f64 / PICOSECONDS
    }

    pub(super) fn per_second(&self) -> f64 {
        self.operations as f64 / self.seconds().max(1e-9)
    }
}

/// What a thread does besides its own work.
pub(super) struct Hooks<'a> {
    /// Returns when every thread has warmed up.
    pub(super) line_up: &'a dyn Fn() -> Result<()>,
    /// Hears what share of the work is done.
    pub(super) advance: &'a dyn Fn(f64),
}

pub(super) fn measure(
    origin: &mut Origin,
    workload: &mut dyn Workload,
    window: Option<u64>,
    length: Length,
    Hooks { line_up, advance }: Hooks<'_>,
) -> Result<Timing> {
    let mut timing = Timing::new(warm_up(origin, workload, window, length)?);
    line_up()?;
    let start = Instant::now();
    let mut round_start = start;
    loop {
        let count = match length {
            Length::Time(_) => timing.batch,
            Length::Operations(all) => timing.batch.min(all - timing.operations),
        };
        let (time, now) = time_batch(origin, workload, window, count)?;
        timing.record(count, time);
        let (done, is_over) = match length {
            Length::Time(all) => ((now - start).div_duration_f64(all), now - start >= all),
            Length::Operations(all) => {
                (timing.operations as f64 / all as f64, timing.operations == all)
            }
        };
        if is_over || now - round_start >= ROUND {
            workload.check_round(origin)?;
            advance(done.min(1.0));
            round_start = Instant::now();
        }
        if is_over {
            return Ok(timing);
        }
    }
}

/// Connects, touches the memory, and finds the size of a batch.
fn warm_up(
    origin: &mut Origin,
    workload: &mut dyn Workload,
    window: Option<u64>,
    length: Length,
) -> Result<u64> {
    let (limit, most) = match length {
        Length::Time(time) => (WARM_UP.min(time), workload.max_batch()),
        Length::Operations(all) => (WARM_UP, workload.max_batch().min(all)),
    };
    time_batch(origin, workload, window, 1)?;
    let (start, mut batch) = (Instant::now(), window.unwrap_or(1).min(most));
    let batch_time = if workload.is_stream() { STREAM_BATCH } else { LATENCY_BATCH };
    loop {
        let (time, now) = time_batch(origin, workload, window, batch)?;
        if time < batch_time && batch < most {
            batch = most.min(2 * batch);
        } else if now - start >= limit {
            return workload.check_round(origin).map(|()| batch);
        }
    }
}

/// How long a batch took, and when it ended.
fn time_batch(
    origin: &mut Origin,
    workload: &mut dyn Workload,
    window: Option<u64>,
    count: u64,
) -> Result<(Duration, Instant)> {
    let (window, mut left) = (window.unwrap_or(count), count);
    let start = Instant::now();
    while left > 0 {
        workload.run(origin, window.min(left))?;
        left = left.saturating_sub(window);
    }
    let end = Instant::now();
    workload.check_batch(count)?;
    Ok((end - start, end))
}
