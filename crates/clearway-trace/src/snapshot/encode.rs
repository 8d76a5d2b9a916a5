//! Writes Clearway's own snapshots in PyTorch's layout.

use std::io::{self, Write};

use clearway::history::{Action, Block, BlockState, Event, Segment, Snapshot};

use super::decode::MAX_DEVICE;

/// Raised when a field of the file is removed or changes its meaning.
const FORMAT_VERSION: u64 = 1;

/// A category and a scope.
type FrameKey<'a> = (&'static str, Option<&'a str>);
type Writer<'a, W> = crate::pickle::Writer<'a, W, FrameKey<'a>>;

/// Writes the snapshots of one or more devices as one pickle, in the layout of
/// `torch.cuda.memory._dump_snapshot()`. `out` needs no buffering, and is flushed.
///
/// `clearway replay` and `torch.cuda._memory_viz` both read the file. In place of a stack, a block has a frame
/// `<category>` that names its category, and inside that a frame `<scope>` if it has a scope. The key
/// `clearway_format_version` is 1.
///
/// ```
/// let device = clearway::Device::open(0)?;
/// device.record_history(100_000);
/// let _weights = device.new_stream()?.zeros::<f32>(1 << 20)?;
///
/// let mut file = Vec::new();
/// clearway_trace::write_snapshot(&[device.snapshot()], &mut file)?;
/// # let read = clearway_trace::Snapshot::read(&file[..])?;
/// # assert_eq!(read.devices()[0].peak_requested_bytes(), 4 << 20);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// # Errors
/// Those of `out`. If two snapshots have the same ordinal, or one has an ordinal above 255, the error is
/// [`InvalidInput`](io::ErrorKind::InvalidInput) and nothing is written.
pub fn write_snapshot(snapshots: &[Snapshot], out: impl Write) -> io::Result<()> {
    let traces = traces_by_ordinal(snapshots)?;
    let segments = snapshots
        .iter()
        .flat_map(|snapshot| snapshot.segments.iter().map(|segment| (snapshot.device, segment)));
    Writer::document(out, |out| {
        out.dict(|out| {
            out.key("clearway_format_version")?.number(FORMAT_VERSION)?;
            out.key("segments")?.list(segments, |out, (device, item)| segment(out, device, item))?;
            out.key("device_traces")?.list(traces, |out, events| out.list(events.unwrap_or_default(), event))
        })
    })
}

fn traces_by_ordinal(snapshots: &[Snapshot]) -> io::Result<Vec<Option<&[Event]>>> {
    let refuse = |message| Err(io::Error::new(io::ErrorKind::InvalidInput, message));
    let mut traces = Vec::new();
    for Snapshot { device, events, .. } in snapshots {
        if *device as u64 > MAX_DEVICE {
            return refuse(format!("a file holds devices 0 to {MAX_DEVICE}, and not {device}: leave it out"));
        }
        traces.resize(traces.len().max(device + 1), None);
        if traces[*device].replace(&events[..]).is_some() {
            return refuse(format!("there are two snapshots of device {device}: write each to its own file"));
        }
    }
    Ok(traces)
}

fn segment<'a>(out: &mut Writer<'a, impl Write>, device: usize, segment: &'a Segment) -> io::Result<()> {
    let active = || segment.blocks.iter().filter(|block| block.state != BlockState::Free);
    let allocated = active().filter(|block| block.state == BlockState::Allocated);
    out.dict(|out| {
        out.key("device")?.number(device as u64)?;
        out.key("address")?.number(segment.address)?;
        out.key("total_size")?.number(segment.bytes)?;
        out.key("allocated_size")?.number(allocated.map(|block| block.bytes).sum())?;
        out.key("active_size")?.number(active().map(|block| block.bytes).sum())?;
        out.key("requested_size")?.number(active().map(|block| block.requested_bytes).sum())?;
        out.key("stream")?.number(segment.stream)?;
        out.key("segment_type")?.text(if segment.is_large { "large" } else { "small" })?;
        out.key("segment_pool_id")?.pair(0, segment.pool)?;
        out.key("is_expandable")?.flag(segment.is_mapped)?;
        out.key("frames")?.list([], frame)?;
        out.key("blocks")?.list(&segment.blocks, block)
    })
}

fn block<'a>(out: &mut Writer<'a, impl Write>, block: &'a Block) -> io::Result<()> {
    let state = match block.state {
        BlockState::Allocated => "active_allocated",
        BlockState::Free => "inactive",
        _ => "active_pending_free",
    };
    let label = (block.state != BlockState::Free).then(|| (block.category.name(), block.scope.as_deref()));
    out.dict(|out| {
        out.key("address")?.number(block.address)?;
        out.key("size")?.number(block.bytes)?;
        out.key("requested_size")?.number(block.requested_bytes)?;
        out.key("state")?.text(state)?;
        frames(out.key("frames")?, label)
    })
}

fn event<'a>(out: &mut Writer<'a, impl Write>, event: &'a Event) -> io::Result<()> {
    let label = Some((event.category.name(), event.scope.as_deref()));
    let (action, label) = match event.action {
        Action::Alloc => ("alloc", label),
        Action::FreeRequested => ("free_requested", label),
        Action::FreeCompleted => ("free_completed", label),
        Action::OutOfMemory => ("oom", label),
        // A page or a segment serves blocks of any category and scope.
        Action::SegmentAlloc => ("segment_alloc", None),
        Action::SegmentFree => ("segment_free", None),
        Action::SegmentMap => ("segment_map", None),
        Action::SegmentUnmap => ("segment_unmap", None),
        // PyTorch's name for an event that moves no memory.
        _ => ("snapshot", None),
    };
    out.dict(|out| {
        out.key("action")?.text(action)?;
        out.key(if event.action == Action::OutOfMemory { "device_free" } else { "addr" })?
            .number(event.address)?;
        out.key("size")?.number(event.bytes)?;
        out.key("stream")?.number(event.stream)?;
        out.key("time_us")?.number(event.time_us)?;
        frames(out.key("frames")?, label)
    })
}

/// The innermost comes first, so a flame graph splits memory by category and then by scope.
fn frames<'a>(out: &mut Writer<'a, impl Write>, label: Option<FrameKey<'a>>) -> io::Result<()> {
    let Some((category, scope)) = label else { return out.list([], frame) };
    let frames = scope.map(|scope| ("<scope>", scope)).into_iter().chain([("<category>", category)]);
    out.shared((category, scope), |out| out.list(frames, frame))
}

fn frame<'a>(out: &mut Writer<'a, impl Write>, (filename, name): (&'a str, &'a str)) -> io::Result<()> {
    out.dict(|out| {
        out.key("filename")?.text(filename)?;
        out.key("line")?.number(0)?;
        out.key("name")?.text(name)
    })
}
