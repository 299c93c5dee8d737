//! Tokio tasks draw tickets from a remote counter, and each writes into the seat that it drew.
//!
//! The server is a second context in this process, and its memory is on the heap, so every operation
//! is a message that one driver sends and the other serves.
//!
//! ```sh
//! cargo run --release --example tokio_tickets
//! ```

use rucx::{AtomicOp, Endpoint, FlushMode, RemoteKey, Rights};
use tokio::task::JoinSet;

const GUESTS: usize = 100;
/// The counter comes first, and then a byte for each seat.
const SEATS: usize = 8;

async fn take_a_seat(endpoint: Endpoint, key: RemoteKey, guest: u8) -> rucx::Result<()> {
    let ticket = endpoint.start_fetch(AtomicOp::Add(1u64), &key, 0)?.await?;
    endpoint.start_put(vec![guest], &key, SEATS + ticket as usize)?.await?;
    endpoint.start_flush(FlushMode::Remote)?.await
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let (server, client) = (rucx::init()?.worker()?, rucx::init()?.worker()?);
    let hall = server.context().register(vec![0; SEATS + GUESTS], Rights::ALL)?;
    let endpoint = client.connect(server.address())?;
    let key = client.context().unpack_key(hall.key())?;
    tokio::spawn(rucx::tokio::drive(server));
    tokio::spawn(rucx::tokio::drive(client));

    let mut guests = JoinSet::new();
    for guest in 1..=GUESTS as u8 {
        guests.spawn(take_a_seat(endpoint.clone(), key.clone(), guest));
    }
    while let Some(seated) = guests.join_next().await {
        seated??;
    }

    let mut seats = endpoint.start_get(vec![0; GUESTS], &key, SEATS)?.await?.into_vec();
    seats.sort_unstable();
    assert!(seats.into_iter().eq(1..=GUESTS as u8));
    println!("{GUESTS} guests have a seat each");
    Ok(())
}
