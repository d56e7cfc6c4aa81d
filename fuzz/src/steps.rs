//! Inputs that are a series of steps. A step is a byte of control, a length of two bytes, and a
//! frame.

use sidelane_engine::Time;

/// These bits of the control are the logarithm of the milliseconds to wait. The others are the
/// target's.
const WAIT: u8 = 0x1f;

/// Each step's control, time and frame.
pub fn steps(mut input: &[u8]) -> impl Iterator<Item = (u8, Time, &[u8])> {
    let mut millis = 0;
    std::iter::from_fn(move || {
        let &[control, high, low, ref rest @ ..] = input else { return None };
        let frame;
        (frame, input) = rest.split_at(rest.len().min(u16::from_be_bytes([high, low]).into()));
        millis += (1 << (control & WAIT)) - 1;
        Some((control, Time::from_millis(millis), frame))
    })
}
