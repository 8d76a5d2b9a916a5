//! A progress bar on standard error, for a terminal only, once a read has taken a while.

use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};

/// A bar that only flashes by is noise.
const DELAY: Duration = Duration::from_millis(300);

/// The bar. It leaves the screen when dropped, so drop it before printing.
pub(crate) struct Meter {
    started: Instant,
    bar: Option<ProgressBar>,
}

impl Meter {
    pub(crate) fn new() -> Self {
        Self { started: Instant::now(), bar: None }
    }

    pub(crate) fn update(&mut self, read_bytes: u64, total_bytes: u64) {
        if self.started.elapsed() < DELAY {
            return;
        }
        let bar = self.bar.get_or_insert_with(|| {
            let style =
                ProgressStyle::with_template("Reading {wide_bar} {bytes} of {total_bytes}, {eta} left")
                    .expect("the template is well formed");
            // This target draws nothing unless standard error is a terminal.
            ProgressBar::with_draw_target(None, ProgressDrawTarget::stderr())
                .with_style(style)
                .with_finish(ProgressFinish::AndClear)
        });
        // A pipe has no size.
        bar.set_length(total_bytes.max(read_bytes));
        bar.set_position(read_bytes);
    }
}
