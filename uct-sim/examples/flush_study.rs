//! How a worker flush's latency and traffic vary with ranks, lanes and queue depth.
//!
//! Every rank puts a block and some words to each of its 16 neighbours on a ring, and flushes its
//! worker. Times are virtual, and come from the models: they compare designs, not machines.
//!
//! ```text
//! cargo run --release -p uct-sim --example flush_study                  # a table
//! cargo run --release -p uct-sim --example flush_study -- rc 4096 2 64  # one row
//! ```

use std::{
    error::Error,
    process::ExitCode,
    sync::mpsc,
    time::{Duration, Instant},
};

use ucp_core::{Context, Endpoint, FlushMode, Region, RemoteKey, Rights, Worker};
use uct_sim::{MAX_LANES, Model, Network};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const NEIGHBOURS: usize = 16;
const BLOCK: usize = 2048;
const WORDS: usize = 8;
/// What one neighbour writes: the block, then the words.
const SLOT: usize = BLOCK + 8 * WORDS;
const MAX_RANKS: usize = 1 << 14;
const MODELS: [&str; 4] = ["rc", "ugni_rdma", "ugni_smsg", "cuda_copy"];

struct Setting<'a> {
    model: &'a str,
    ranks: usize,
    lanes: usize,
    depth: usize,
}

struct Rank {
    worker: Worker,
    region: Region,
    neighbours: Vec<(Endpoint, RemoteKey)>,
}

impl Setting<'_> {
    fn network(&self) -> Result<Network> {
        // With buffers this small a block counts as large, so the core stripes it over the lanes.
        let rails = |model: Model| model.rma(64, 256).zero_copy(256, 1 << 20);
        let model = match self.model {
            "rc" => rails(Model::rc()),
            "ugni_rdma" => rails(Model::ugni_rdma()),
            "cuda_copy" => rails(Model::cuda_copy()),
            "ugni_smsg" => Model::ugni_smsg(),
            other => return Err(format!("no model {other:?}; there are {MODELS:?}").into()),
        };
        Ok(Network::new(1, vec![model.queue_depth(self.depth); self.lanes]))
    }

    fn build_ranks(&self, network: &Network) -> Result<Vec<Rank>> {
        let mut ranks = Vec::new();
        for _ in 0..self.ranks {
            let node = network.add_node();
            let context =
                Context::builder().domains(node.domains()).clock(network.clock()).build()?;
            let worker = context.worker()?;
            let polled = worker.clone();
            network.set_poller(&node, move || polled.progress());
            let region = context.allocate(NEIGHBOURS * SLOT, Rights::WRITE)?;
            ranks.push(Rank { worker, region, neighbours: Vec::new() });
        }
        for index in 0..self.ranks {
            for distance in 1..=NEIGHBOURS {
                let (worker, peer) =
                    (&ranks[index].worker, &ranks[(index + distance) % self.ranks]);
                let endpoint = worker.connect(peer.worker.address())?;
                let key = worker.context().unpack_key(peer.region.key())?;
                ranks[index].neighbours.push((endpoint, key));
            }
        }
        Ok(ranks)
    }

    fn print_row(&self) -> Result<()> {
        let started = Instant::now();
        let network = self.network()?;
        let ranks = self.build_ranks(&network)?;
        // The first round pays for the connections.
        exchange(&network, &ranks, 1)?;
        let before = network.counters();
        let latencies = exchange(&network, &ranks, 2)?;
        let after = network.counters();

        let micros = |rank: usize| latencies[rank].as_secs_f64() * 1e6;
        let each = |count: u64| count as f64 / self.ranks as f64;
        let Self { model, ranks, lanes, depth } = *self;
        println!(
            "{model:<10}{ranks:>6}{lanes:>6}{depth:>6}{:>11.1}{:>9.1}{:>7.0}{:>9.0}{:>8.0}{:>12.0}{:>6.0}{:>8.1}",
            micros(ranks / 2),
            micros(ranks - 1),
            each(after.rma - before.rma),
            each(after.messages - before.messages),
            each(after.replies - before.replies),
            each(after.flush_reads - before.flush_reads),
            each(after.full - before.full),
            started.elapsed().as_secs_f64(),
        );
        Ok(())
    }
}

/// Has every rank put and flush at one instant, checks the data, and gives the flushes' latencies in
/// ascending order.
fn exchange(network: &Network, ranks: &[Rank], value: u8) -> Result<Vec<Duration>> {
    let (clock, (sender, ends)) = (network.clock(), mpsc::channel());
    let start = clock.now();
    for Rank { worker, neighbours, .. } in ranks {
        for (slot, (endpoint, key)) in neighbours.iter().enumerate() {
            endpoint.start_put(vec![value; BLOCK], key, slot * SLOT)?;
            for word in 0..WORDS {
                endpoint.try_put(&[value; 8], key, slot * SLOT + BLOCK + 8 * word)?;
            }
        }
        let (clock, sender) = (clock.clone(), sender.clone());
        worker.start_flush(FlushMode::Remote)?.on_complete(worker, move |result| {
            sender.send(result.map(|()| clock.now() - start)).expect("the receiver waits");
        });
    }
    network.run_until_idle();

    let latencies = ends.try_iter().collect::<ucp_core::Result<Vec<_>>>()?;
    assert_eq!(latencies.len(), ranks.len(), "every flush ends");
    let mut bytes = vec![0; NEIGHBOURS * SLOT];
    for rank in ranks {
        rank.region.read(0, &mut bytes)?;
        assert!(bytes.iter().all(|&byte| byte == value), "every put has arrived");
    }
    Ok(latencies)
}

fn settings(arguments: &[String]) -> Result<Vec<Setting<'_>>> {
    let number = |text: &str, name: &str, max: usize| {
        let number = text.parse().ok().filter(|number| (1..=max).contains(number));
        number.ok_or_else(|| format!("{name} is a number from 1 to {max}, not {text:?}"))
    };
    match arguments {
        [] => {
            let ranks = [32, 512].map(|ranks| ("rc", ranks, 1, 64));
            let lanes = [1, 2, 4, 8].map(|lanes| ("rc", 128, lanes, 64));
            let depths =
                MODELS.iter().flat_map(|&model| [1, 4, 16].map(|depth| (model, 128, 1, depth)));
            let all = ranks.into_iter().chain(lanes).chain(depths);
            Ok(all
                .map(|(model, ranks, lanes, depth)| Setting { model, ranks, lanes, depth })
                .collect())
        }
        [model, ranks, lanes, depth] => Ok(vec![Setting {
            model,
            ranks: number(ranks, "RANKS", MAX_RANKS)?,
            lanes: number(lanes, "LANES", MAX_LANES)?,
            depth: number(depth, "DEPTH", 1 << 20)?,
        }]),
        _ => {
            Err(format!("usage: flush_study [MODEL RANKS LANES DEPTH], with a MODEL of {MODELS:?}")
                .into())
        }
    }
}

fn study() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let settings = settings(&arguments)?;
    println!("{:30}flush, virtual µs   -------------- per rank --------------   real", "");
    println!(
        "model      ranks lanes depth     median  slowest    RMA messages replies flush reads  full seconds"
    );
    settings.iter().try_for_each(Setting::print_row)?;
    let status = std::fs::read_to_string("/proc/self/status")?;
    if let Some(peak) = status.lines().find_map(|line| line.strip_prefix("VmHWM:")) {
        println!("peak memory: {}", peak.trim());
    }
    Ok(())
}

fn main() -> ExitCode {
    study().map_or_else(
        |error| {
            eprintln!("flush_study: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

#[test]
fn the_study_runs_on_every_model() {
    for model in MODELS {
        Setting { model, ranks: 5, lanes: 2, depth: 2 }.print_row().unwrap();
    }
}
