//! ResNet-18's convolutions on the host: the tuner's choice, every candidate, and PyTorch's CPU kernels.
//!
//! Arguments: a batch size (4 by default), and `nchw` or `nhwc` for one layout only.

use std::io::{BufRead, BufReader, Lines, Write};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};

use clearway::{Backend, Runtime, Stream};
use clearway_math::Result;
use clearway_math::conv::{Conv2d, Convolver, Key, Layout, Pass};

/// Everyone takes turns, so that other load on the machine falls on all. The fastest run counts.
const ROUNDS: usize = 16;
const RUNS: usize = 3;
const PASSES: [(Pass, &str); 3] =
    [(Pass::Forward, "forward"), (Pass::BackwardData, "data"), (Pass::BackwardFilter, "filter")];

/// Input channels, output channels, the input's side, the filter's side, the stride, and how many layers.
const LAYERS: [[usize; 6]; 11] = [
    [3, 64, 224, 7, 2, 1],
    [64, 64, 56, 3, 1, 4],
    [64, 128, 56, 3, 2, 1],
    [64, 128, 56, 1, 2, 1],
    [128, 128, 28, 3, 1, 3],
    [128, 256, 28, 3, 2, 1],
    [128, 256, 28, 1, 2, 1],
    [256, 256, 14, 3, 1, 3],
    [256, 512, 14, 3, 2, 1],
    [256, 512, 14, 1, 2, 1],
    [512, 512, 7, 3, 1, 3],
];

/// `benches/peer/time_pytorch.py`, which answers each line with a time.
struct Peer {
    child: Child,
    answers: Lines<BufReader<ChildStdout>>,
}

impl Peer {
    fn start() -> Option<Self> {
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../peer/time_pytorch.py");
        let mut child = Command::new("python")
            .args(["-B", script])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .ok()?;
        let mut peer = Self { answers: BufReader::new(child.stdout.take()?).lines(), child };
        println!("Beside {}", peer.answers.next()?.ok()?);
        Some(peer)
    }

    fn seconds(&mut self, request: &[usize]) -> Option<f64> {
        let request: Vec<_> = request.iter().map(usize::to_string).collect();
        writeln!(self.child.stdin.as_mut()?, "{}", request.join(" ")).ok()?;
        let seconds = self.answers.next()?.ok()?.parse().ok();
        // Its threads spin for a while before they sleep.
        std::thread::sleep(Duration::from_millis(15));
        seconds
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        let _ = self.child.wait();
    }
}

/// The seconds of one pass of one shape, or of all layers of that shape.
struct Row {
    /// In the heuristic's order.
    candidates: Vec<(String, f64)>,
    tuned: usize,
    pytorch: f64,
    /// Each candidate's time in the first half of the rounds, and in the second.
    halves: [Vec<f64>; 2],
}

impl Row {
    fn best(&self) -> f64 {
        self.candidates.iter().map(|one| one.1).fold(f64::INFINITY, f64::min)
    }

    fn tuned(&self) -> f64 {
        self.candidates[self.tuned].1
    }

    /// Whether the first half's fastest is within 5% in the second. Where not, the machine is too noisy to judge a tuner.
    fn repeats(&self) -> bool {
        let [first, second] = &self.halves;
        let fastest = (0..first.len()).min_by(|&a, &b| first[a].total_cmp(&first[b])).unwrap_or(0);
        second.iter().all(|other| second[fastest] <= 1.05 * other)
    }

    fn of(&self, name: &str) -> Option<f64> {
        self.candidates.iter().find(|one| one.0 == name).map(|one| one.1)
    }
}

fn measure(
    stream: &Stream,
    conv: &Conv2d,
    pass: Pass,
    mut pytorch: impl FnMut() -> Option<f64>,
) -> Result<Row> {
    let (convolver, mut random) = (Convolver::new(stream.device()), fastrand::Rng::with_seed(1));
    let mut tensor = |sizes: [usize; 4]| {
        stream.upload(&Vec::from_iter((0..sizes.iter().product()).map(|_: usize| random.f32() - 0.5)))
    };
    let (x, w, y) = (tensor(conv.input())?, tensor(conv.filter())?, tensor(conv.output()?)?);
    let (a, b, mut c) = match pass {
        Pass::Forward => (x, w, y),
        Pass::BackwardData => (y, w, x),
        _ => (x, y, w),
    };
    stream.synchronize()?;
    let choice = loop {
        match stream.tune(&Key::<f32>::new(conv, pass)?)? {
            choice if choice.is_provisional() => std::thread::sleep(Duration::from_millis(50)),
            choice => break choice,
        }
    };
    let algorithms = convolver.algorithms::<f32>(stream, conv, pass)?;
    let mut row = Row {
        candidates: algorithms.iter().map(|one| (one.name().to_owned(), f64::INFINITY)).collect(),
        tuned: algorithms
            .iter()
            .position(|one| one == choice.algorithm())
            .expect("the choice is a candidate"),
        pytorch: f64::NAN,
        halves: [(); 2].map(|()| vec![f64::INFINITY; algorithms.len()]),
    };
    for round in 0..ROUNDS {
        // Whoever follows PyTorch's turn finds the processor cold, so that is shared out too.
        for at in (0..algorithms.len()).map(|turn| (round + turn) % algorithms.len()) {
            let (algorithm, (_, least)) = (&algorithms[at], &mut row.candidates[at]);
            for _ in 0..RUNS {
                let start = Instant::now();
                convolver.run(stream, algorithm, &a, &b, &mut c)?;
                stream.synchronize()?;
                let (seconds, half) =
                    (start.elapsed().as_secs_f64(), &mut row.halves[2 * round / ROUNDS][at]);
                (*least, *half) = (least.min(seconds), half.min(seconds));
            }
        }
        row.pytorch = row.pytorch.min(pytorch().unwrap_or(f64::NAN));
    }
    Ok(row)
}

fn summarize(what: &str, rows: &[(f64, &Row)]) {
    let total = |of: &dyn Fn(&Row) -> Option<f64>| -> Option<f64> {
        rows.iter().map(|(layers, row)| of(row).map(|seconds| layers * seconds * 1e3)).sum()
    };
    let always = |of: fn(&Row) -> f64| total(&|row| Some(of(row))).unwrap_or(f64::NAN);
    let singles =
        rows[0].1.candidates.iter().filter_map(|(name, _)| Some((name, total(&|row| row.of(name))?)));
    let (name, single) = singles.min_by(|a, b| a.1.total_cmp(&b.1)).expect("direct computes every shape");
    let (tuned, best) = (always(Row::tuned), always(Row::best));
    let excesses = || rows.iter().map(|(_, row)| 100.0 * (row.tuned() / row.best() - 1.0));
    println!(
        "{what:8} tuned {tuned:6.1} ms, best {best:6.1} ({:+.1}%; {} of {} shapes within 5%, worst {:+.1}%; the best repeats in {}), \
         heuristic {:6.1}, all {name} {single:6.1}, PyTorch {:6.1}",
        100.0 * (tuned / best - 1.0),
        excesses().filter(|&excess| excess <= 5.0).count(),
        rows.len(),
        excesses().fold(0.0, f64::max),
        rows.iter().filter(|(_, row)| row.repeats()).count(),
        always(|row| row.candidates[0].1),
        always(|row| row.pytorch),
    );
}

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let batch = arguments.iter().find_map(|word| word.parse().ok()).unwrap_or(4);
    let (threads, mut peer) = (rayon::current_num_threads(), Peer::start());
    if peer.is_none() {
        println!("`python` has no PyTorch, so its column is empty. scripts/bench provides one");
    }
    let stream =
        Runtime::builder().backend(Backend::Host).tuning_file(None).build()?.device(0)?.new_stream()?;
    for (layout, other) in [(Layout::Nchw, "nhwc"), (Layout::Nhwc, "nchw")] {
        if arguments.iter().any(|word| word == other) {
            continue;
        }
        println!(
            "\n{layout:?}, f32, batch {batch}, {threads} threads, in ms. The tuner's choice has a star."
        );
        let mut rows = Vec::new();
        for (index, (pass, pass_name)) in PASSES.into_iter().enumerate() {
            for [channels, filters, side, taps, stride, layers] in LAYERS {
                let (input, filter, padding) =
                    ([batch, channels, side, side], [filters, channels, taps, taps], taps / 2);
                let conv =
                    Conv2d::new(input, filter).stride([stride; 2]).padding([padding; 2]).layout(layout);
                let head = [index, usize::from(layout == Layout::Nhwc), threads, RUNS];
                let request =
                    [&head[..], &input, &filter, &[stride, stride, padding, padding, 1, 1, 1]].concat();
                let row = measure(&stream, &conv, pass, || peer.as_mut()?.seconds(&request))?;
                print!(
                    "{pass_name:8}{channels:3}>{filters:<3} {side:3} {taps}x{taps}/{stride}  PyTorch {:6.2} ",
                    row.pytorch * 1e3
                );
                for (at, (name, seconds)) in row.candidates.iter().enumerate() {
                    print!(" {}{name} {:.2}", if at == row.tuned { "*" } else { "" }, seconds * 1e3);
                }
                println!();
                rows.push((layers as f64, row));
            }
        }
        println!("\nAll 20 layers:");
        let rows: Vec<_> = rows.iter().map(|(layers, row)| (*layers, row)).collect();
        PASSES.iter().zip(rows.chunks(LAYERS.len())).for_each(|((_, name), rows)| summarize(name, rows));
        summarize("all", &rows);
    }
    Ok(())
}
