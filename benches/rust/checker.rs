//! What the checker adds to each operation, and the memory that it needs over ten million of them.
//!
//! It runs on a host device, and its launches queue nothing, so that all the time is the runtime's. Times are
//! this thread's CPU time, the least of several rounds in which the checker is off and on by turns.

use std::sync::Weak;
use std::time::Duration;

use clearway::check::Use;
use clearway::interop::{CollectiveCall, GroupInfo, Member, Supervisor};
use clearway::{Backend, Buffer, Error, Result, Runtime, Stream, StreamOptions};
use rustix::time::{ClockId, clock_gettime};

const BUFFERS: usize = 999;
const ROUNDS: usize = 9;
const STEPS: u32 = 30_000;

struct Nobody;

impl Supervisor for Nobody {
    fn abort(&self, _: &Error) {}
}

struct Job {
    runtime: Runtime,
    streams: Vec<Stream>,
    inputs: Vec<Buffer<u8>>,
    outputs: Vec<Buffer<u8>>,
    groups: [(Member, u64); 2],
    rng: fastrand::Rng,
    /// The next address that no work has used.
    fresh: u64,
}

type Step = fn(&mut Job) -> Result<()>;

impl Job {
    fn new(is_checked: bool) -> Result<Self> {
        let runtime = Runtime::builder().backend(Backend::Host).check(is_checked).build()?;
        let device = runtime.device(0)?;
        let streams: Vec<_> = (0..8).map(|_| device.new_stream()).collect::<Result<_>>()?;
        let mut inputs: Vec<_> = (0..BUFFERS).map(|_| streams[0].zeros(4096)).collect::<Result<_>>()?;
        let outputs = inputs.split_off(2 * BUFFERS / 3);
        let join =
            |id| device.interop().join_group(GroupInfo::new("group", id, [0], 0), Weak::<Nobody>::new());
        let groups = [0, 1].map(|id| (join(2 * u128::from(is_checked) + id), 0));
        device.synchronize()?;
        Ok(Self {
            runtime,
            streams,
            inputs,
            outputs,
            groups,
            rng: fastrand::Rng::with_seed(1),
            fresh: 1 << 40,
        })
    }

    fn launch_on(&mut self, stream: usize) -> Result<()> {
        let [a, b] = [(); 2].map(|()| &self.inputs[self.rng.usize(..2 * BUFFERS / 3)]);
        let output = &mut self.outputs[self.rng.usize(..BUFFERS / 3)];
        // SAFETY: it queues nothing.
        unsafe { self.streams[stream].launch((a, b, output), |_, _| ()) }
    }

    fn launch_anywhere(&mut self) -> Result<()> {
        let stream = self.rng.usize(..self.streams.len());
        self.launch_on(stream)
    }

    fn launch_unordered(&mut self) -> Result<()> {
        let [a, b] = [(); 2].map(|()| Use::read(&self.inputs[self.rng.usize(..2 * BUFFERS / 3)]));
        let output = Use::write(&self.outputs[self.rng.usize(..BUFFERS / 3)]);
        // SAFETY: it queues nothing.
        unsafe { self.streams[0].launch_unordered("kernel", &[a, b, output], |_| ()) }
    }

    fn allocate_and_free(&mut self) -> Result<()> {
        // SAFETY: no work uses the block.
        unsafe { self.runtime.free_raw(self.streams[0].alloc_raw(4096)?) }
    }

    fn use_a_temporary(&mut self) -> Result<()> {
        let (stream, bytes) = (&self.streams[0], self.rng.usize(1..1 << 16));
        // SAFETY: nothing reads the buffer, and the launch queues nothing.
        unsafe { stream.launch(&mut stream.uninit::<u8>(bytes)?, |_, _| ()) }
    }

    fn follow_a_stream(&mut self) -> Result<()> {
        let [ours, theirs] = [(); 2].map(|()| &self.streams[self.rng.usize(..self.streams.len())]);
        ours.wait_for(&theirs.record()?)
    }

    fn queue_a_collective(&mut self) -> Result<()> {
        let (member, sequence) = &mut self.groups[self.rng.usize(..2)];
        *sequence += 1;
        let (call, output) = (CollectiveCall::new("all_reduce", *sequence), &mut self.outputs[0]);
        // SAFETY: it queues nothing.
        unsafe { member.launch(&self.streams[0], &[call], output, |_, _| Ok(())) }.map(drop)
    }

    fn touch_a_new_address(&mut self) -> Result<()> {
        self.fresh += 256;
        // SAFETY: it queues nothing.
        unsafe { self.streams[0].launch_unordered("kernel", &[Use::write_range(self.fresh, 64)], |_| ()) }
    }

    fn nanoseconds(&mut self, step: Step) -> Result<f64> {
        let now = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default();
        let start = now();
        (0..STEPS).try_for_each(|_| step(self))?;
        let time = now() - start;
        self.streams[0].device().synchronize()?;
        Ok(time.as_nanos() as f64 / f64::from(STEPS))
    }
}

fn resident_mib() -> f64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let kib = status
        .lines()
        .find_map(|line| line.strip_prefix("RssAnon:")?.trim().strip_suffix(" kB")?.parse().ok());
    kib.unwrap_or(f64::NAN) / 1024.0
}

/// Ten million operations, on a new thread and with one stream replaced for each thousand.
fn endure(name: &str, steps: &[Step]) -> Result<()> {
    let mut job = Job::new(true)?;
    print!("{name:<44}");
    for thousand in 1..=10_000 {
        let options = StreamOptions::new().blocking(job.rng.bool());
        job.streams[1 + thousand % 7] = job.streams[0].device().new_stream_with(options)?;
        let work = || (0..1000).try_for_each(|at| steps[at % steps.len()](&mut job));
        std::thread::scope(|scope| scope.spawn(work).join())
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
        if [1000, 5000, 10_000].contains(&thousand) {
            print!("{:>10.1}", resident_mib());
        }
    }
    println!();
    assert_eq!(job.runtime.checker().races(), []);
    Ok(())
}

fn main() -> Result<()> {
    let operations: [(&str, Step); 8] = [
        ("an allocation and a free", Job::allocate_and_free),
        ("a launch, 3 of 999 buffers", |job| job.launch_on(0)),
        ("the same, on any of 8 streams", Job::launch_anywhere),
        ("an unordered launch, 3 of 999 ranges", Job::launch_unordered),
        ("an allocation, a launch and a free", Job::use_a_temporary),
        ("an event and a stream's wait for it", Job::follow_a_stream),
        ("a host wait for an idle stream", |job| job.streams[0].synchronize()),
        ("a collective", Job::queue_a_collective),
    ];
    println!("{:<44}{:>10}{:>10}{:>10}", "ns an operation", "off", "on", "added");
    for (name, step) in operations {
        let (mut jobs, mut best) = ([Job::new(false)?, Job::new(true)?], [f64::MAX; 2]);
        for at in [0, 1].repeat(ROUNDS) {
            best[at] = best[at].min(jobs[at].nanoseconds(step)?);
        }
        println!("{name:<44}{:>10.0}{:>10.0}{:>10.0}", best[0], best[1], best[1] - best[0]);
    }

    println!("\n{:<44}{:>10}{:>10}{:>10}", "MiB resident, checker on, after operations", "1M", "5M", "10M");
    let mut mixed = Vec::from_iter(operations.map(|(_, step)| step));
    // It would race with the launches on other streams.
    mixed.remove(3);
    endure("the above, mixed", &mixed)?;
    endure("a new address each time, and no wait", &[Job::touch_a_new_address])
}
