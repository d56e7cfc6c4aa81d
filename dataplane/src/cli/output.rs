//! How commands print their results.

use std::io::{self, BufWriter, Write};

use serde::Serialize;
pub use sidelane_telemetry::harmless;

/// Writes to standard output. A reader that has seen enough, like `head`, is no failure.
pub fn print(write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> io::Result<()> {
    let mut out = BufWriter::new(io::stdout().lock());
    match write(&mut out).and_then(|()| out.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        outcome => outcome,
    }
}

/// A result that has a form for scripts and a form for people.
pub trait Printable: Serialize {
    fn describe(&self, out: &mut dyn Write) -> io::Result<()>;
}

#[derive(Clone, Copy, clap::Args)]
pub struct OutputFormat {
    /// Print the result as JSON
    #[arg(long)]
    pub json: bool,
}

impl OutputFormat {
    pub fn print(self, report: &impl Printable) -> io::Result<()> {
        print(|out| self.write(report, out))
    }

    pub fn write(self, report: &impl Printable, out: &mut dyn Write) -> io::Result<()> {
        if !self.json {
            return report.describe(out);
        }
        serde_json::to_writer_pretty(&mut *out, report)?;
        writeln!(out)
    }
}

/// Aligned columns. They widen as rows come, so a table of any length can be streamed.
#[derive(Default)]
pub struct Columns {
    widths: Vec<usize>,
}

impl Columns {
    pub fn write(&mut self, rows: &[Vec<String>], out: &mut dyn Write) -> io::Result<()> {
        let rows: Vec<Vec<_>> =
            rows.iter().map(|row| row.iter().map(|cell| harmless(cell)).collect()).collect();
        for row in &rows {
            self.widths.resize(self.widths.len().max(row.len()), 0);
            for (width, cell) in self.widths.iter_mut().zip(row) {
                *width = cell.chars().count().max(*width);
            }
        }
        for row in rows {
            let cells = row.iter().zip(&self.widths);
            let line: String = cells.map(|(cell, &width)| format!("{cell:width$}  ")).collect();
            writeln!(out, "{}", line.trim_end())?;
        }
        Ok(())
    }
}

/// "1 service", "2 services".
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
