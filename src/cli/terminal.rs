//! Progress and warnings on standard error: a bar on a terminal, and plain lines in a log.

use std::io::{IsTerminal, Write};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use indicatif::{HumanDuration, ProgressBar, ProgressDrawTarget, ProgressState, ProgressStyle};

use crate::parallel::lock;
use crate::progress::{Progress, Unit};
use crate::report::printable;

/// Shorter work shows no bar, which would only flicker.
const BAR_DELAY: Duration = Duration::from_millis(200);
const LINE_INTERVAL: Duration = Duration::from_secs(10);

struct Current {
    bar: ProgressBar,
    /// When to show the bar, or the next line.
    due: Option<Instant>,
}

pub struct Terminal {
    is_interactive: bool,
    current: Mutex<Option<Current>>,
}

impl Terminal {
    pub fn new() -> Self {
        Self { is_interactive: std::io::stderr().is_terminal(), current: Mutex::default() }
    }
}

/// Prints a labelled message. A closed standard error is no reason to stop.
pub fn say(label: &str, message: &str) {
    let lines: Vec<_> = message.lines().map(printable).collect();
    let _ = writeln!(std::io::stderr(), "{label}: {}", lines.join(&format!("\n{}", " ".repeat(label.len() + 2))));
}

/// At the mean rate so far. The latest rate would swing, since attention and feed-forward steps differ widely.
fn time_left(elapsed: Duration, done: u64, total: Option<u64>) -> HumanDuration {
    let seconds = elapsed.as_secs_f64() * total.unwrap_or(0).saturating_sub(done) as f64 / done as f64;
    HumanDuration(Duration::try_from_secs_f64(seconds).unwrap_or_default())
}

impl Progress for Terminal {
    fn begin(&self, label: &str, total: u64, unit: Unit) {
        let amount = if unit == Unit::Bytes { "{bytes}/{total_bytes} {bytes_per_sec}" } else { "{percent}%" };
        let style = ProgressStyle::with_template(&format!("{{msg}} {{wide_bar}} {amount}, {{left}} left"))
            .expect("a valid template")
            .with_key("left", |state: &ProgressState, line: &mut dyn std::fmt::Write| {
                _ = write!(line, "{:#}", time_left(state.elapsed(), state.pos(), state.len()));
            });
        let bar = ProgressBar::with_draw_target(Some(total), ProgressDrawTarget::hidden())
            .with_style(style)
            .with_message(printable(label));
        let due = Some(Instant::now() + if self.is_interactive { BAR_DELAY } else { LINE_INTERVAL });
        *lock(&self.current) = Some(Current { bar, due });
    }

    fn advance(&self, amount: u64) {
        let Some(Current { bar, due }) = &mut *lock(&self.current) else { return };
        bar.inc(amount);
        if due.take_if(|due| *due <= Instant::now()).is_none() {
            return;
        }
        if self.is_interactive {
            bar.set_draw_target(ProgressDrawTarget::stderr());
        } else {
            let percent = (100 * bar.position() / bar.length().unwrap_or(1).max(1)).min(100);
            let left = time_left(bar.elapsed(), bar.position(), bar.length());
            say(&bar.message(), &format!("{percent}%, {left} left"));
            *due = Some(Instant::now() + LINE_INTERVAL);
        }
    }

    fn end(&self) {
        lock(&self.current).take().inspect(|current| current.bar.finish_and_clear());
    }

    fn note(&self, message: &str) {
        say("note", message);
    }

    fn warn(&self, message: &str) {
        match &*lock(&self.current) {
            Some(current) => current.bar.suspend(|| say("warning", message)),
            None => say("warning", message),
        }
    }
}
