//! Records a short program on a host device, writes its snapshot, and prints the allocator's own figures.
//!
//! ```sh
//! cargo run -p clearway-trace --example write_snapshot -- snapshot.pickle [MAX_EVENTS]
//! cargo run -- replay snapshot.pickle
//! python -m torch.cuda._memory_viz trace_plot snapshot.pickle -o trace.html
//! ```

use std::error::Error;
use std::fs::File;
use std::process::ExitCode;
use std::sync::mpsc;
use std::time::Duration;

use clearway::{Backend, Builder, Scope};

const MIB: usize = 1 << 20;
const DEADLINE: Duration = Duration::from_secs(60);
const USAGE: &str = "usage: write_snapshot FILE [MAX_EVENTS]";

fn main() -> ExitCode {
    let Err(error) = run() else { return ExitCode::SUCCESS };
    eprintln!("error: {error}");
    ExitCode::from(2)
}

fn run() -> Result<(), Box<dyn Error>> {
    let mut args = std::env::args_os().skip(1);
    let path = args.next().ok_or(USAGE)?;
    let max_events = args.next().map_or(Some(100_000), |text| text.to_str()?.parse().ok()).ok_or(USAGE)?;

    let settings = Builder::from_env()?.backend(Backend::Host).host_capacity(128 * MIB as u64);
    let device = settings.build()?.device(0)?;
    device.record_history(max_events);
    let (compute, side) = (device.new_stream()?, device.new_stream()?);

    let weights = {
        let _scope = Scope::open("weights");
        [compute.zeros::<u8>(32 * MIB)?, compute.zeros(1000)?]
    };
    // The device has no room for both batches, so the second takes the memory of the first.
    for stream in [&compute, &side] {
        let _scope = Scope::open("batch");
        drop(stream.zeros::<u8>(64 * MIB)?);
        device.synchronize_timeout(DEADLINE)?;
    }
    if let Err(error) = compute.zeros::<u8>(1024 * MIB) {
        eprintln!("as intended, {error}");
    }
    device.trim_timeout(DEADLINE)?;

    // This buffer is dropped while another stream still reads it, so its free is pending in the snapshot.
    let (finish, finished) = mpsc::channel::<()>();
    side.run(&compute.zeros::<u8>(3 * MIB)?, move |_| _ = finished.recv())?;

    let (snapshot, stats) = (device.snapshot(), device.stats());
    drop((finish, weights));
    File::create(&path)
        .and_then(|file| clearway_trace::write_snapshot(&[snapshot], file))
        .map_err(|error| format!("cannot write {}: {error}. Choose another path.", path.display()))?;

    for (name, figure) in [
        ("requested", stats.requested_bytes),
        ("allocated", stats.allocated_bytes),
        ("reserved", stats.reserved_bytes),
    ] {
        println!("{name}_bytes {}\npeak_{name}_bytes {}", figure.all.current, figure.all.peak);
    }
    Ok(device.synchronize_timeout(DEADLINE)?)
}
