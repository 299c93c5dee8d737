//! A flush of several workers, for programs that give each thread its own.

use std::time::Instant;

use crate::{Deadline, Error, ErrorKind, FlushMode, Request, Result, Worker};

/// A [`Worker::flush`] of each of `workers`, all at once, while their threads go on using them.
///
/// It makes progress on all of them, so they may be each other's targets, and their threads may be
/// busy or gone. It waits for every flush, and then its error names each worker, by its index, that
/// lost an operation or missed the deadline.
pub fn flush_all(workers: &[Worker], deadline: impl Into<Deadline>) -> Result<()> {
    let until = deadline.into().instant(Instant::now);
    let mut flushes: Vec<_> = workers.iter().map(|it| it.start_flush(FlushMode::Remote)).collect();
    while let Some(waiting) = flushes.iter_mut().position(|flush| outcome(flush).is_none()) {
        let waited = workers[waiting].wait_until(until, || {
            let work: usize = workers.iter().map(Worker::progress).sum();
            work > 0 || outcome(&mut flushes[waiting]).is_some()
        });
        if waited.is_err() || until.is_some_and(|until| Instant::now() >= until) {
            break;
        }
    }
    let late =
        || Err(Error::new(ErrorKind::TimedOut, "the deadline passed before its flush ended"));
    let failures: Vec<_> = (flushes.iter_mut().enumerate())
        .filter_map(|(index, flush)| Some((index, outcome(flush).unwrap_or_else(late).err()?)))
        .collect();
    let Some((_, first)) = failures.first() else { return Ok(()) };
    let each: Vec<_> = failures.iter().map(|(at, error)| format!("worker {at}: {error}")).collect();
    Err(Error::new(first.kind(), each.join("; ")))
}

fn outcome(flush: &mut Result<Request>) -> Option<Result<()>> {
    flush.as_mut().map_or_else(|error| Some(Err(error.clone())), Request::test)
}

#[cfg(test)]
mod tests {
    use std::{thread, time::Duration};

    use super::*;
    use crate::{AtomicOp, Config, Region, RemoteKey, Rights};

    const PATIENCE: Duration = Duration::from_secs(60);

    fn workers<const N: usize>(transport: &str) -> ([Worker; N], Region, RemoteKey) {
        let context = Config::default().transports(transport).open().unwrap();
        let region = context.register(vec![0; 8], Rights::ALL).unwrap();
        let key = context.unpack_key(region.key()).unwrap();
        ([(); N].map(|()| context.worker().unwrap()), region, key)
    }

    #[test]
    fn covers_workers_that_target_each_other_and_whose_threads_are_gone() {
        for transport in ["shm", "tcp"] {
            let (workers, region, key) = workers::<4>(transport);
            thread::scope(|scope| {
                for (index, worker) in workers.iter().enumerate() {
                    let (next, key) = (workers[(index + 1) % 4].address(), &key);
                    scope.spawn(move || {
                        let endpoint = worker.connect(next).unwrap();
                        for _ in 0..100 {
                            endpoint.start_atomic(AtomicOp::Add(1u64), key, 0).unwrap();
                        }
                    });
                }
            });
            flush_all(&workers, PATIENCE).unwrap();
            assert_eq!(region.load::<u64>(0), Ok(400));
        }
    }

    #[test]
    fn names_each_worker_that_failed_or_was_late() {
        let ([idle, cancelled, late, stalled], _region, key) = workers("shm");
        let endpoints = [&cancelled, &late].map(|it| it.connect(stalled.address()).unwrap());
        endpoints.iter().for_each(|endpoint| endpoint.try_put(&[1], &key, 0).unwrap());
        endpoints[0].flush_cancel(PATIENCE).unwrap();

        let error = flush_all(&[idle, cancelled, late], Duration::from_millis(50)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Cancelled);
        let message = error.to_string();
        assert!(message.starts_with("worker 1: operations were lost"), "{message}");
        assert!(message.ends_with("worker 2: the deadline passed before its flush ended"));
        assert_eq!(flush_all(&[], Duration::ZERO), Ok(()));
    }
}
