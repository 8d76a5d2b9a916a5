//! Peak reserved memory on the histories of PyTorch programs.

use std::path::Path;

use clearway::{MemoryMode, Runtime};
use clearway_trace::{Action, Replay, Snapshot, Timeline, replay};
use serde_json::Value;

use crate::{Result, against, amount, files, pytorch, table};

const MIB: u64 = 1 << 20;
/// What PyTorch's two allocators reserved for each workload.
const RESULTS: &str = include_str!("../../workloads/results.json");

/// A replay in mapped mode, and one in segment mode.
fn replays(name: &str, timeline: &Timeline) -> Result<(Replay, Replay)> {
    let in_mode = |mode| {
        replay(timeline, Runtime::builder().memory_mode(mode)).map_err(|error| format!("{name}: {error}"))
    };
    Ok((in_mode(MemoryMode::Mapped)?, in_mode(MemoryMode::Segment)?))
}

/// What `replay` asks of Clearway, for PyTorch.
fn requests(timeline: &Timeline) -> Vec<pytorch::Request> {
    let start = timeline.live_at_start().iter();
    let events = timeline.events().iter().filter_map(|event| match event.action {
        Action::Alloc => Some((event.address, Some((event.size_bytes, event.stream)))),
        Action::FreeCompleted => Some((event.address, None)),
        _ => None,
    });
    start.map(|block| (block.address, Some((block.requested_bytes, block.stream)))).chain(events).collect()
}

fn per_gib(count: u64, bytes: u64) -> f64 {
    count as f64 * (1024 * MIB) as f64 / bytes.max(1) as f64
}

/// The project's own workloads, which ran under both of PyTorch's allocators.
pub(crate) fn recordings(folder: &Path) -> Result<String> {
    let results: Value = serde_json::from_str(RESULTS)?;
    let (mut peak_rows, mut log_ratios) = (Vec::new(), [0.0; 4]);
    let (mut mapping_rows, mut mapping_sums) = (Vec::new(), [0.0; 2]);
    for (name, path) in files(folder, ".pickle.gz")? {
        let snapshot = Snapshot::open(path).map_err(|error| format!("{name}: {error}"))?;
        let peak = |allocator: &str| results[&name][allocator]["peak_reserved_bytes"].as_u64();
        let mappings = results[&name]["expandable"]["driver"]["maps"].as_u64();
        let ([timeline], Some(native), Some(expandable), Some(expandable_mappings)) =
            (snapshot.devices(), peak("native"), peak("expandable"), mappings)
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
        row.push(format!("{:.4}", segment.peak_reserved_bytes as f64 / native as f64));
        peak_rows.push(row);

        let mut row = vec![format!("`{name}`")];
        for (count, sum) in [expandable_mappings, mapped.mappings].into_iter().zip(&mut mapping_sums) {
            row.extend([amount(count, 1), format!("{:.0}", per_gib(count, requested))]);
            *sum += per_gib(count, requested);
        }
        mapping_rows.push(row);
    }

    let count = peak_rows.len() as f64;
    let means @ [native, _, _, segment] = log_ratios.map(|sum| (sum / count).exp());
    let mut row = vec!["Geometric mean".to_owned(), String::new()];
    row.extend(means.map(|mean| format!("{mean:.3}x")));
    row.push(format!("{:.4}", segment / native));
    peak_rows.push(row);
    let mut row = vec!["Mean".to_owned()];
    row.extend(mapping_sums.iter().flat_map(|sum| [String::new(), format!("{:.0}", sum / count)]));
    mapping_rows.push(row);

    let peak_header = [
        "Recording",
        "Peak requested, MiB",
        pytorch::HEADER[0],
        pytorch::HEADER[1],
        "Clearway, mapped",
        "Clearway, segment",
        "Segment / native",
    ];
    let mapping_header = ["Recording", "Mappings, expandable", "Per GiB", "Mappings, Clearway", "Per GiB"];
    Ok([table(&peak_header, &peak_rows), table(&mapping_header, &mapping_rows)].join("\n"))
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
            let mut row = vec![
                format!("`{name}`, device {}", timeline.device()),
                format!("{} ({})", amount(timeline.events().len() as u64, 1), timeline.history().as_str()),
                amount(requested, MIB),
                against(timeline.recorded_peak_reserved_bytes(), requested, MIB),
            ];
            row.extend(
                pytorch::cells(&requests(timeline), requested, MIB)
                    .map_err(|error| format!("{name}: {error}"))?,
            );
            row.extend([&mapped, &segment].map(|each| against(each.peak_reserved_bytes, requested, MIB)));
            row.push(format!("{:.0}", per_gib(mapped.mappings, requested)));
            rows.push(row);
        }
    }
    let header = [
        "Snapshot",
        "Events",
        "Peak requested, MiB",
        "As recorded",
        pytorch::HEADER[0],
        pytorch::HEADER[1],
        "Clearway, mapped",
        "Clearway, segment",
        "Mappings per GiB",
    ];
    Ok(table(&header, &rows) + &refusals)
}
