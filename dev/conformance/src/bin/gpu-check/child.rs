//! Runs one case in a process of its own, with a deadline.

use std::io::{self, BufRead, BufReader};
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

/// Tells this executable to run the one case that is named next, on the vendor named after it.
pub(crate) const FLAG: &str = "--only";

/// The exit status of a child whose case does not apply to this machine.
const SKIPPED: u8 = 77;

/// Ends the process as a skipped case.
pub(crate) fn skip(reason: std::fmt::Arguments<'_>) -> ! {
    println!("{reason}");
    std::process::exit(SKIPPED.into())
}

/// Takes the outcome of a library's first call. Without the library, it ends the process as a skipped case.
pub(crate) fn skip_if_unsupported(outcome: clearway_math::Result<()>) {
    if let Err(clearway_math::Error::Unsupported(cause)) = outcome {
        skip(format_args!("{cause}"))
    }
    outcome.unwrap()
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Outcome {
    Passed,
    Skipped,
    Failed,
    Hung,
}

pub(crate) fn command(name: &str, vendor: &str) -> io::Result<Command> {
    let mut command = Command::new(std::env::current_exe()?);
    command.args([FLAG, name, vendor]);
    Ok(command)
}

/// Starts the children of one run.
pub(crate) struct Launcher {
    vendor: &'static str,
    /// The variable that hides the devices past the first two, and its value.
    visible: Option<(&'static str, String)>,
}

impl Launcher {
    /// A driver's start takes longer for each device that it sees, and no case uses more than two.
    pub(crate) fn new(vendor: &'static str, devices: usize) -> Self {
        // Each of HIP's variables chooses among the devices that the last one leaves.
        let hip = ["HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"];
        let names = if vendor == "hip" { &hip[..] } else { &hip[1..2] };
        let set = |&name| Some((name, std::env::var(name).ok().filter(|list| !list.is_empty())?));
        let (name, list) = names.iter().find_map(set).unwrap_or((names[names.len() - 1], "0,1".to_owned()));
        let first_two = Vec::from_iter(list.split(',').take(2)).join(",");
        Self { vendor, visible: (devices > 2).then_some((name, first_two)) }
    }

    /// How the case ended, and all that it printed until then.
    pub(crate) fn run(&self, name: &str, patience: Duration) -> (Outcome, String) {
        self.try_to_run(name, patience)
            .unwrap_or_else(|error| (Outcome::Failed, format!("it could not be run: {error}")))
    }

    fn try_to_run(&self, name: &str, patience: Duration) -> io::Result<(Outcome, String)> {
        let (reader, writer) = io::pipe()?;
        let mut child = command(name, self.vendor)?
            .envs(self.visible.clone())
            .stdin(Stdio::null())
            .stdout(writer.try_clone()?)
            .stderr(writer)
            .spawn()?;
        let (sender, lines) = mpsc::channel();
        thread::spawn(move || {
            BufReader::new(reader).split(b'\n').map_while(Result::ok).try_for_each(|line| sender.send(line))
        });
        let (deadline, mut output) = (Instant::now() + patience, String::new());
        let status = loop {
            match lines.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
                Ok(line) => output.extend([&*String::from_utf8_lossy(&line), "\n"]),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => match child.try_wait()? {
                    Some(status) => break status,
                    None => thread::sleep(Duration::from_millis(1)),
                },
            }
            if Instant::now() >= deadline {
                // A process that is stuck inside the driver may not even die, so it is not waited for.
                child.kill()?;
                return Ok((Outcome::Hung, format!("{output}it had not ended after {patience:?}")));
            }
        };
        Ok(match status.code() {
            Some(0) => (Outcome::Passed, output),
            Some(code) if code == i32::from(SKIPPED) => (Outcome::Skipped, output),
            _ => (Outcome::Failed, format!("{output}{status}")),
        })
    }
}
