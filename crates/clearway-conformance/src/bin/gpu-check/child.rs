//! Runs one case in a process of its own, with a deadline.

use std::io::{self, Read};
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

/// Tells this executable to run the one case that is named next, on the vendor named after it.
pub(crate) const FLAG: &str = "--only";

/// The exit status of a child whose case does not apply to this machine.
pub(crate) const SKIPPED: u8 = 77;

/// Takes the outcome of a library's first call. Without the library, it ends the process as a skipped case.
pub(crate) fn skip_if_unsupported(outcome: clearway_math::Result<()>) {
    if let Err(clearway_math::Error::Unsupported(cause)) = outcome {
        println!("{cause}");
        std::process::exit(SKIPPED.into())
    }
    outcome.unwrap()
}

pub(crate) enum Outcome {
    Passed,
    Skipped,
    Failed,
    Hung,
}

/// How the case ended, and all that it printed.
pub(crate) fn run(name: &str, vendor: &str, deadline: Duration) -> io::Result<(Outcome, String)> {
    let (mut reader, writer) = io::pipe()?;
    let mut child = Command::new(std::env::current_exe()?)
        .args([FLAG, name, vendor])
        .stdin(Stdio::null())
        .stdout(writer.try_clone()?)
        .stderr(writer)
        .spawn()?;
    let (sender, receiver) = mpsc::channel();
    thread::spawn(move || {
        let mut output = Vec::new();
        sender.send(reader.read_to_end(&mut output).map(|_| String::from_utf8_lossy(&output).into_owned()))
    });
    let Ok(output) = receiver.recv_timeout(deadline) else {
        // A process that is stuck inside the driver may not even die, so it is not waited for.
        child.kill()?;
        return Ok((Outcome::Hung, format!("it had not ended after {deadline:?}")));
    };
    let (output, status) = (output?, child.wait()?);
    Ok(match status.code() {
        Some(0) => (Outcome::Passed, output),
        Some(code) if code == i32::from(SKIPPED) => (Outcome::Skipped, output),
        _ => (Outcome::Failed, format!("{output}\n{status}")),
    })
}
