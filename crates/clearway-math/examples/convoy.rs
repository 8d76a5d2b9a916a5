//! Two workers, each with a device. One runs a long step, while the other meets new convolution shapes.
//!
//! PyTorch ends each algorithm search by emptying the cache of every device. That frees under the device's
//! allocator lock, and a free waits for the device, so both workers stand still until the step ends.
//! The first run here plays that policy, with a lock of its own. The second is plain Clearway.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use clearway::{Backend, Buffer, Device, Runtime, Stream};
use clearway_math::Result;
use clearway_math::conv::{Conv2d, Convolver, Key, Pass};

const STEP: Duration = Duration::from_secs(2);
const SHAPES: usize = 8;
const BATCH_ELEMENTS: usize = 1 << 18;

struct Worker {
    device: Device,
    stream: Stream,
    /// Stands for PyTorch's allocator lock. Only its flush ever holds it for long.
    allocator: Mutex<()>,
}

impl Worker {
    fn new(device: Device) -> Result<Self> {
        Ok(Self { stream: device.new_stream()?, device, allocator: Mutex::default() })
    }

    fn zeros(&self, len: usize) -> Result<Buffer<f32>> {
        let _lock = self.allocator.lock().unwrap_or_else(PoisonError::into_inner);
        Ok(self.stream.zeros(len)?)
    }

    fn flush_like_pytorch(&self) -> Result<()> {
        let _lock = self.allocator.lock().unwrap_or_else(PoisonError::into_inner);
        Ok(self.device.trim_timeout(10 * STEP).map(drop)?)
    }
}

/// The longest of the things that it has timed.
#[derive(Default)]
struct Longest(Duration);

impl Longest {
    fn time<T>(&mut self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let start = Instant::now();
        let outcome = work();
        self.0 = self.0.max(start.elapsed());
        outcome
    }

    fn milliseconds(&self) -> f64 {
        self.0.as_secs_f64() * 1e3
    }
}

/// Queues the long step, and goes on preparing the batches that follow it. Returns its longest stall.
fn step(worker: &Worker, has_begun: &AtomicBool) -> Result<Longest> {
    let mut stall = Longest::default();
    // Like a kernel, the step keeps its device busy and leaves the processor free.
    let queued = worker.stream.run((), |()| thread::sleep(STEP)).and_then(|()| worker.stream.record());
    has_begun.store(true, Ordering::Release);
    let end = queued?;
    while !end.is_done()? {
        stall.time(|| worker.zeros(BATCH_ELEMENTS))?;
        thread::sleep(Duration::from_millis(5));
    }
    Ok(stall)
}

/// Convolves images of new sizes. Returns its longest stall, and its longest search.
fn search(workers: &[Worker; 2], flushes: bool) -> Result<[Longest; 2]> {
    let (worker, [mut stall, mut searching]) = (&workers[1], <[Longest; 2]>::default());
    let (convolver, stream) = (Convolver::new(&worker.device), &worker.stream);
    for shape in 0..SHAPES {
        let conv = Conv2d::new([1, 32, 24 + 2 * shape, 32], [32, 32, 3, 3]).padding([1, 1]);
        searching.time(|| stream.tune(&Key::<f32>::new(&conv, Pass::Forward)?))?;
        stall.time(|| {
            if flushes {
                workers.iter().try_for_each(Worker::flush_like_pytorch)?;
            }
            let tensor = |sizes: [usize; 4]| worker.zeros(sizes.iter().product());
            let (input, filter) = (tensor(conv.input())?, tensor(conv.filter())?);
            convolver.forward(stream, &conv, &input, &filter, &mut tensor(conv.output()?)?)?;
            Ok(stream.synchronize()?)
        })?;
    }
    Ok([stall, searching])
}

fn run(policy: &str, flushes: bool) -> Result<()> {
    let runtime = Runtime::builder().backend(Backend::Host).host_devices(2).tuning_file(None).build()?;
    let workers = [Worker::new(runtime.device(0)?)?, Worker::new(runtime.device(1)?)?];
    // Earlier steps have left their activations in the cache.
    drop(workers[0].zeros(64 * BATCH_ELEMENTS)?);
    workers[0].stream.synchronize()?;

    let has_begun = AtomicBool::new(false);
    let (stepped, searched) = thread::scope(|scope| {
        let stepper = scope.spawn(|| step(&workers[0], &has_begun));
        while !has_begun.load(Ordering::Acquire) {
            thread::yield_now();
        }
        let searched = search(&workers, flushes);
        (stepper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)), searched)
    });
    let (stepper, [searcher, searching]) = (stepped?, searched?);
    let released: u64 = workers.iter().map(|worker| worker.device.stats().reserved_bytes.all.removed).sum();
    println!(
        "{policy:26}{:11.1} ms{:15.1} ms{:16.1} MiB{:10}{:14.1} ms",
        stepper.milliseconds(),
        searcher.milliseconds(),
        released as f64 / f64::from(1 << 20),
        workers[1].device.tuning_stats().searches,
        searching.milliseconds(),
    );
    Ok(())
}

fn main() -> Result<()> {
    println!("One worker runs a step of {STEP:?} on host:0. Another searches {SHAPES} new shapes on host:1.");
    println!(
        "A stall is the longest that a worker's other calls took, apart from the search's own trials.\n"
    );
    println!(
        "{:26}{:>14}{:>18}{:>20}{:>10}{:>17}",
        "", "step's stall", "searcher's stall", "back to the driver", "searches", "longest search"
    );
    run("A flush after each search", true)?;
    run("Clearway", false)
}
