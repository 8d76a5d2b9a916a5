//! `clearway replay`: what PyTorch reserved for a recorded run, beside what Clearway reserves.

use std::path::PathBuf;

use clearway::Builder;
use clearway_trace::{Action, History, Snapshot, Timeline};
use comfy_table::{CellAlignment, Table, presets};
use serde::{Serialize, Serializer};

use crate::{EXIT_FINE, Failure, output};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A file written by torch.cuda.memory._dump_snapshot(), plain or gzip
    file: PathBuf,

    /// Print exact bytes as JSON instead of a table
    #[arg(long)]
    json: bool,
}

/// The JSON output. Scripts depend on these names: add to them, and change none.
#[derive(Serialize)]
struct Report {
    schema: u32,
    devices: Vec<DeviceReport>,
}

#[derive(Serialize)]
struct DeviceReport {
    device: usize,
    #[serde(serialize_with = "history_word")]
    history: History,
    peak_requested_bytes: u64,
    recorded_peak_reserved_bytes: u64,
    policies: Policies,
}

#[derive(Serialize)]
struct Policies {
    clearway: Policy,
}

#[derive(Serialize)]
struct Policy {
    peak_reserved_bytes: u64,
}

fn history_word<S: Serializer>(history: &History, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(history.as_str())
}

pub(crate) fn run(args: &Args) -> Result<u8, Failure> {
    let file = args.file.display();
    let settings = Builder::from_env().map_err(|error| Failure(error.to_string()))?;
    let snapshot = Snapshot::open(&args.file).map_err(|error| Failure(format!("{file}: {error}")))?;

    let mut report = Report { schema: 1, devices: Vec::new() };
    for timeline in snapshot.devices() {
        let device = timeline.device();
        let replay = clearway_trace::replay(timeline, settings.clone())
            .map_err(|error| Failure(format!("{file}: cannot replay device {device}: {error}")))?;
        report.devices.push(DeviceReport {
            device,
            history: timeline.history(),
            peak_requested_bytes: timeline.peak_requested_bytes(),
            recorded_peak_reserved_bytes: timeline.recorded_peak_reserved_bytes(),
            policies: Policies { clearway: Policy { peak_reserved_bytes: replay.peak_reserved_bytes } },
        });
    }

    let text = if args.json {
        serde_json::to_string_pretty(&report).expect("a report has no maps, and no field that can fail")
    } else {
        [table(&report.devices)].into_iter().chain(notes(snapshot.devices())).collect::<Vec<_>>().join("\n")
    };
    output::print(&text).map(|()| EXIT_FINE)
}

fn table(devices: &[DeviceReport]) -> String {
    if devices.is_empty() {
        return "The snapshot has no segments and no events: the process had not used a GPU's memory.".into();
    }
    let mut table = Table::new();
    table.load_style(presets::UTF8_BORDERS_ONLY);
    table.set_header(["Device", "History", "Peak requested", "PyTorch reserved", "Clearway reserves"]);
    for device in devices {
        let with_ratio = |reserved_bytes: u64| match device.peak_requested_bytes {
            0 => output::size(reserved_bytes),
            requested_bytes => {
                let ratio = reserved_bytes as f64 / requested_bytes as f64;
                format!("{} ({ratio:.2}x)", output::size(reserved_bytes))
            }
        };
        table.add_row([
            device.device.to_string(),
            device.history.as_str().into(),
            output::size(device.peak_requested_bytes),
            with_ratio(device.recorded_peak_reserved_bytes),
            with_ratio(device.policies.clearway.peak_reserved_bytes),
        ]);
    }
    table.column_iter_mut().skip(2).for_each(|column| column.set_cell_alignment(CellAlignment::Right));
    table.to_string()
}

/// Where the comparison favours one side, the reader must know.
fn notes(devices: &[Timeline]) -> impl Iterator<Item = String> {
    let any_history = |history| devices.iter().any(|device| device.history() == history);
    let any_release = devices
        .iter()
        .flat_map(Timeline::events)
        .any(|event| matches!(event.action, Action::SegmentFree | Action::SegmentUnmap));
    let notes = [
        (
            any_history(History::Partial),
            "partial: the events begin mid-run. PyTorch's figure includes what it had cached by then, while\n\
             Clearway starts from the live blocks alone. For a fair comparison, call\n\
             torch.cuda.memory._record_memory_history() before the first allocation.",
        ),
        (
            any_history(History::None),
            "none: the file has no events, so these are the figures of its final state, and the run's peak\n\
             is unknown. Call torch.cuda.memory._record_memory_history() before the first allocation.",
        ),
        (
            any_release,
            "PyTorch gave memory back during this run, on empty_cache() or a full device, which can lower\n\
             its peak. The replay never empties Clearway's cache.",
        ),
    ];
    notes.into_iter().filter(|&(applies, _)| applies).map(|(_, note)| note.into())
}
