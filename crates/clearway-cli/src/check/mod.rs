//! `clearway check`: what stalled, and who hung.

mod hangs;
mod text;

use std::path::PathBuf;

use clearway_trace::check::{Diagnosis, Verdict, check};
use clearway_trace::printable;
use serde::Serialize;

use crate::progress::Meter;
use crate::{EXIT_FINE, EXIT_PROBLEMS, Failure, html, output};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The traces, dumps or logs of one job, or folders that hold them; plain or gzip, under any name
    #[arg(required = true, value_name = "PATH")]
    paths: Vec<PathBuf>,

    /// Print the whole result as JSON
    #[arg(long)]
    json: bool,

    /// Also write a report with charts, as one file that works offline
    #[arg(long, value_name = "OUT")]
    html: Option<PathBuf>,
}

/// The JSON output. Scripts depend on its names: add to them, and change none.
#[derive(Serialize)]
struct Report<'a> {
    schema: u32,
    #[serde(flatten)]
    diagnosis: &'a Diagnosis,
}

pub(crate) fn run(args: &Args) -> Result<u8, Failure> {
    html::check_target(args.html.as_deref(), &args.paths)?;
    let mut progress = Meter::new();
    let diagnosis =
        check(&args.paths, move |read_bytes, total_bytes| progress.update(read_bytes, total_bytes))
            .map_err(|error| Failure(printable(&error.to_string()).into()))?;
    if let Some(out) = &args.html {
        html::check::write(out, &args.paths, &diagnosis)?;
    }
    if args.json {
        output::print_json(&Report { schema: 1, diagnosis: &diagnosis })?;
    } else {
        output::print(&text::render(&diagnosis))?;
    }
    Ok(if diagnosis.verdict == Verdict::Problems { EXIT_PROBLEMS } else { EXIT_FINE })
}
