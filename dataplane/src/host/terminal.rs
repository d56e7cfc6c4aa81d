//! The settings of the terminal on standard input.

use rustix::stdio::stdin;
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcsetattr};

/// Dropping this puts them back, for a process that may end while a prompt has changed them.
pub struct Saved(Termios);

pub fn save() -> Option<Saved> {
    tcgetattr(stdin()).ok().map(Saved)
}

impl Drop for Saved {
    fn drop(&mut self) {
        let _ = tcsetattr(stdin(), OptionalActions::Now, &self.0);
    }
}
