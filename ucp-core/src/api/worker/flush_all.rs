//! A flush of several workers, for programs that give each thread its own.

use std::sync::Arc;

use uct_core::ErrorKind;

use crate::{
    api::{Request, Worker},
    endpoint::FlushMode,
    engine::Engine,
    error::{Error, Result},
    runtime::Deadline,
};

/// A [`Worker::flush`] of each of `workers`, all at once, while their threads go on using them.
///
/// It makes progress on all of them, so they may be each other's targets, and their threads may be
/// busy or gone. It waits for every flush, and then its error names each worker, by its index, that
/// lost an operation or missed the deadline. [`Error::losses`] has the losses of all of them.
pub fn flush_all(workers: &[Worker], deadline: impl Into<Deadline>) -> Result<()> {
    let Some(clock) = workers.first().map(|it| &it.context().domains.clock) else { return Ok(()) };
    let until = deadline.into().instant(|| clock.now());
    let mut flushes: Vec<_> = workers.iter().map(|it| it.start_flush(FlushMode::Remote)).collect();
    while let Some(waiting) = flushes.iter_mut().position(|flush| outcome(flush).is_none()) {
        let worker = &workers[waiting];
        let waited = worker.wait_until(until, || {
            // The wait polls its own worker. Doing so here too would wake it from every sleep.
            let others = workers.iter().filter(|it| !Arc::ptr_eq(it.shared(), worker.shared()));
            let work: usize = others.map(Worker::progress).sum();
            work > 0 || outcome(&mut flushes[waiting]).is_some()
        });
        if waited.is_err() || until.is_some_and(|until| clock.now() >= until) {
            break;
        }
    }
    let late = |worker: &Worker| {
        let waits = worker.shared().peek().map(|engine| engine.describe_wait(None));
        let error = Error::new(ErrorKind::TimedOut, "the deadline passed before its flush ended");
        Err(error.with_note(&waits.unwrap_or_default()))
    };
    let failures = flushes.iter_mut().enumerate().filter_map(|(index, flush)| {
        Some((
            format!("worker {index}"),
            outcome(flush).unwrap_or_else(|| late(&workers[index])).err()?,
        ))
    });
    Error::of_each(failures).map_or(Ok(()), Err)
}

fn outcome(flush: &mut Result<Request>) -> Option<Result<()>> {
    flush
        .as_mut()
        .map_or_else(|error| Some(Err(error.clone())), |it| it.test_by(Engine::take_awaited))
}
