//! Times puts and gets over `rc`, between two contexts of one process whose target never progresses.
//!
//!     cargo bench --bench verbs -- ORIGIN_PORT TARGET_PORT
//!
//! Prints a line for each case: its name, and operations per second. `compare` runs it in the guest,
//! beside perftest and UCX doing the same.

use std::{
    collections::VecDeque,
    env,
    error::Error,
    time::{Duration, Instant},
};

use rucx::{Buffer, Context, Endpoint, RemoteKey, Rights, Transfer, TransferError};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const PATIENCE: Duration = Duration::from_secs(60);
const LARGE: usize = 64 << 10;
/// How many large transfers are in flight. `compare` gives perftest the same depth.
const WINDOW: usize = 16;
const LARGE_COUNT: usize = 600;
const SMALL_COUNT: usize = 20_000;

/// Operations per second, after a warm-up of a tenth as many.
fn rate(count: usize, mut run: impl FnMut(usize) -> Result<()>) -> Result<f64> {
    run(count / 10)?;
    let start = Instant::now();
    run(count)?;
    Ok(count as f64 / start.elapsed().as_secs_f64())
}

fn small_puts(endpoint: &Endpoint, key: &RemoteKey) -> Result<f64> {
    rate(SMALL_COUNT, |count| {
        (1..=count as u64).try_for_each(|n| endpoint.put(&n.to_ne_bytes(), key, 0, PATIENCE))?;
        Ok(endpoint.flush(PATIENCE)?)
    })
}

fn stream(
    context: &Context,
    endpoint: &Endpoint,
    start: impl Fn(Buffer) -> std::result::Result<Transfer, TransferError>,
) -> Result<f64> {
    let mut idle = (0..WINDOW).map(|_| context.buffer(LARGE)).collect::<rucx::Result<Vec<_>>>()?;
    let mut window = VecDeque::<Transfer>::new();
    let failed = |failure: TransferError| failure.error().clone();
    rate(LARGE_COUNT, |count| {
        for _ in 0..count {
            let buffer = match idle.pop() {
                Some(buffer) => buffer,
                None => window.pop_front().expect("it is full").wait(PATIENCE).map_err(failed)?,
            };
            window.push_back(start(buffer).map_err(failed)?);
        }
        Ok(endpoint.flush(PATIENCE)?)
    })
}

fn main() -> Result<()> {
    let ports: Vec<_> = env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    let [origin_port, target_port] = &ports[..] else {
        eprintln!("this benchmark needs two RDMA ports, which may be the same: mlx5_0:1 mlx5_1:1");
        return Ok(());
    };
    for batching in [false, true] {
        let open = |port: &str| -> Result<Context> {
            let config = uct_verbs::Config::default().devices([port]).batching(batching);
            Ok(Context::builder().domains(uct_verbs::domains(&config)?).build()?)
        };
        let (here, there) = (open(origin_port)?, open(target_port)?);
        let (origin, target) = (here.worker_builder().spin(PATIENCE).build()?, there.worker()?);
        let region = there.region_builder(Rights::ALL).require_pinned(true).allocate(LARGE)?;
        let (endpoint, key) = (origin.connect(target.address())?, here.unpack_key(region.key())?);

        let name = if batching { "put_8_batched" } else { "put_8" };
        println!("{name} {:.0}", small_puts(&endpoint, &key)?);
        assert_eq!(region.load::<u64>(0)?, SMALL_COUNT as u64);
        if !batching {
            println!(
                "put_64k {:.1}",
                stream(&here, &endpoint, |data| endpoint.start_put(data, &key, 0))?
            );
            println!(
                "get_64k {:.1}",
                stream(&here, &endpoint, |into| endpoint.start_get(into, &key, 0))?
            );
        }
    }
    Ok(())
}
