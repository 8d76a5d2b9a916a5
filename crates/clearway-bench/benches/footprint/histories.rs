//! Peak reserved memory on the histories of PyTorch programs.

use std::path::Path;

use clearway::{MemoryMode, Runtime};
use clearway_trace::{Replay, Snapshot, Timeline, replay};
use serde_json::Value;

use crate::{Result, against, amount, files, table};

const MIB: u64 = 1 << 20;
/// What PyTorch's two allocators reserved for each workload.
const RESULTS: &str = include_str!("../../../../benches/workloads/results.json");

/// A replay in mapped mode, and one in segment mode.
fn replays(name: &str, timeline: &Timeline) -> Result<(Replay, Replay)> {
    let in_mode = |mode| {
        replay(timeline, Runtime::builder().memory_mode(mode)).map_err(|error| format!("{name}: {error}"))
    };
    Ok((in_mode(MemoryMode::Mapped)?, in_mode(MemoryMode::Segment)?))
}

fn mappings_per_gib(replay: &Replay) -> f64 {
    replay.mappings as f64 * (1024 * MIB) as f64 / replay.peak_requested_bytes.max(1) as f64
}

/// The project's own workloads, which also ran under expandable segments.
pub(crate) fn recordings(folder: &Path) -> Result<String> {
    let results: Value = serde_json::from_str(RESULTS)?;
    let (mut rows, mut log_ratios, mut mappings) = (Vec::new(), [0.0; 4], 0.0);
    for (name, path) in files(folder, ".pickle.gz")? {
        let snapshot = Snapshot::open(path).map_err(|error| format!("{name}: {error}"))?;
        let pytorch = |allocator: &str| results[&name][allocator]["peak_reserved_bytes"].as_u64();
        let ([timeline], Some(native), Some(expandable)) =
            (snapshot.devices(), pytorch("native"), pytorch("expandable"))
        else {
            return Err(
                format!("{name} is no workload of results.json. Pass its folder as --snapshots").into()
            );
        };
        let (mapped, segment) = replays(&name, timeline)?;
        let requested = timeline.peak_requested_bytes();
        let mut row = vec![format!("`{name}`"), amount(requested, MIB)];
        let peaks = [native, expandable, mapped.peak_reserved_bytes, segment.peak_reserved_bytes];
        for (reserved, sum) in peaks.into_iter().zip(&mut log_ratios) {
            row.push(against(reserved, requested, MIB));
            *sum += (reserved as f64 / requested as f64).ln();
        }
        row.push(format!("{:.0}", mappings_per_gib(&mapped)));
        mappings += mappings_per_gib(&mapped);
        rows.push(row);
    }
    let count = rows.len() as f64;
    let mut means = vec!["Mean".to_owned(), String::new()];
    means.extend(log_ratios.map(|sum| format!("{:.3}x", (sum / count).exp())));
    means.push(format!("{:.0}", mappings / count));
    rows.push(means);
    let header = [
        "Recording",
        "Peak requested, MiB",
        "PyTorch, native",
        "PyTorch, expandable",
        "Clearway, mapped",
        "Clearway, segment",
        "Mappings per GiB",
    ];
    Ok(table(&header, &rows))
}

/// Any snapshots. One that cannot be read is named below the table.
pub(crate) fn snapshots(folder: &Path) -> Result<String> {
    let (mut rows, mut refusals) = (Vec::new(), String::new());
    for (name, path) in files(folder, ".pickle.gz")? {
        let snapshot = match Snapshot::open(path) {
            Ok(snapshot) => snapshot,
            Err(error) => {
                refusals += &format!("\n`{name}` is left out: {error}\n");
                continue;
            }
        };
        for timeline in snapshot.devices() {
            let (mapped, segment) = replays(&name, timeline)?;
            let requested = timeline.peak_requested_bytes();
            let peaks = [
                timeline.recorded_peak_reserved_bytes(),
                mapped.peak_reserved_bytes,
                segment.peak_reserved_bytes,
            ];
            let mut row = vec![
                format!("`{name}`"),
                timeline.device().to_string(),
                format!("{} ({})", amount(timeline.events().len() as u64, 1), timeline.history().as_str()),
                amount(requested, MIB),
            ];
            row.extend(peaks.map(|reserved| against(reserved, requested, MIB)));
            row.push(format!("{:.0}", mappings_per_gib(&mapped)));
            rows.push(row);
        }
    }
    let header = [
        "Snapshot",
        "Device",
        "Events",
        "Peak requested, MiB",
        "PyTorch, as recorded",
        "Clearway, mapped",
        "Clearway, segment",
        "Mappings per GiB",
    ];
    Ok(table(&header, &rows) + &refusals)
}
