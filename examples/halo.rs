//! Conway's Life on a torus that is cut into bands, one for each rank.
//!
//! In each step a rank puts its edge rows into its neighbours' memory, each with a signal that says
//! which step it belongs to. There is no barrier between steps.
//!
//! ```sh
//! cargo build --release --examples && mpiexec -n 4 target/release/examples/halo
//! ```

use std::time::Duration;

use rucx::{Job, Result, Rights, Signal};

const PATIENCE: Duration = Duration::from_secs(60);
const WIDTH: usize = 32;
const ROWS_PER_RANK: usize = 8;
const STEPS: u64 = 50;

type Row = [u8; WIDTH];

/// A mailbox is a signal and then a row.
const MAILBOX: usize = 8 + WIDTH;
const FROM_ABOVE: usize = 0;
const FROM_BELOW: usize = 1;

/// A neighbour is at most one step ahead, so two mailboxes for each side never clash.
fn mailbox(side: usize, step: u64) -> usize {
    (2 * side + step as usize % 2) * MAILBOX
}

fn main() -> Result<()> {
    let mut job = Job::join()?;
    let (rank, size) = (job.rank(), job.size());
    let context = rucx::init()?;
    let worker = context.worker()?;
    let halo = context.allocate(4 * MAILBOX, Rights::WRITE)?;
    job.serve(&worker);

    let addresses = job.exchange(worker.address(), PATIENCE)?;
    let keys = job.exchange(halo.key(), PATIENCE)?;
    let neighbour = |rank: usize| -> Result<_> {
        Ok((worker.connect(&addresses[rank % size])?, context.unpack_key(&keys[rank % size])?))
    };
    let (above, below) = (neighbour(rank + size - 1)?, neighbour(rank + 1)?);

    let mut whole: Vec<Row> = (0..size * ROWS_PER_RANK).map(first_row).collect();
    let ours = rank * ROWS_PER_RANK..(rank + 1) * ROWS_PER_RANK;
    let mut band = whole[ours.clone()].to_vec();
    for step in 1..=STEPS {
        let edges = [(&above, FROM_BELOW, band[0]), (&below, FROM_ABOVE, band[ROWS_PER_RANK - 1])];
        for ((endpoint, key), side, row) in edges {
            let at = mailbox(side, step);
            endpoint.put_signal(&row, key, at + 8, Signal::set(step, key, at), PATIENCE)?;
        }
        let receive = |side| {
            let at = mailbox(side, step);
            worker.wait_until(PATIENCE, || halo.load(at) == Ok(step))?;
            halo.load::<Row>(at + 8)
        };
        band = evolve(receive(FROM_ABOVE)?, &band, receive(FROM_BELOW)?);
    }
    worker.flush(PATIENCE)?;

    // The same game in one piece, with no communication.
    for _ in 0..STEPS {
        whole = evolve(whole[whole.len() - 1], &whole, whole[0]);
    }
    assert_eq!(band, whole[ours]);
    if rank == 0 {
        let alive = whole.as_flattened().iter().filter(|cell| **cell == 1).count();
        println!("{size} ranks ran {STEPS} steps exactly; {alive} cells are alive");
    }
    job.finish(PATIENCE)
}

fn first_row(row: usize) -> Row {
    let bits = (row as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 20;
    std::array::from_fn(|column| (bits >> column & 1) as u8)
}

fn evolve(above: Row, band: &[Row], below: Row) -> Vec<Row> {
    let rows = [&[above], band, &[below]].concat();
    let next = |three: &[Row]| {
        std::array::from_fn(|column| {
            let (left, right) = ((column + WIDTH - 1) % WIDTH, (column + 1) % WIDTH);
            let block: u8 = three.iter().map(|row| row[left] + row[column] + row[right]).sum();
            u8::from(block == 3 || block == 4 && three[1][column] == 1)
        })
    };
    rows.windows(3).map(next).collect()
}
