//! Which of the frames to be sent leave by another port than they came from.

use std::ops::Range;

use super::BURST;

/// As many frames as one call gives.
const FRAMES: usize = 4 * BURST;

/// The frame leaves by the port that it came from.
const HERE: u16 = u16::MAX;

/// By a frame's position among those to be sent.
pub struct Exits {
    ports: Box<[u16; FRAMES]>,
    /// False only if all are [`HERE`].
    has_any: bool,
}

fn port_at(ports: &[u16], frame: usize) -> Option<usize> {
    ports.get(frame).copied().filter(|&port| port != HERE).map(usize::from)
}

impl Exits {
    pub fn new() -> Self {
        Self { ports: Box::new([HERE; FRAMES]), has_any: false }
    }

    #[inline(always)]
    pub fn clear(&mut self) {
        if std::mem::take(&mut self.has_any) {
            self.ports.fill(HERE);
        }
    }

    #[inline(always)]
    pub fn set(&mut self, frame: usize, port: usize) {
        (self.ports[frame % FRAMES], self.has_any) = (port as u16, true);
    }

    /// Those of a burst's packets, which are forgotten here, if any has one.
    pub fn take_burst(&mut self) -> Option<impl Fn(usize) -> Option<usize> + use<>> {
        let ports: [u16; BURST] = *self.ports.first_chunk().filter(|_| self.has_any)?;
        self.clear();
        Some(move |frame: usize| port_at(&ports, frame))
    }

    pub fn set_all(&mut self, frames: Range<usize>, port: usize) {
        frames.for_each(|frame| self.set(frame, port));
    }

    #[inline(always)]
    pub fn get(&self, frame: usize) -> Option<usize> {
        port_at(&*self.ports, frame)
    }

    /// See [`super::Worker::take_crossing`].
    #[inline(always)]
    pub fn take<P>(&mut self, frames: &mut Vec<P>, taken: &mut Vec<P>) -> Option<usize> {
        if self.has_any { self.take_some(frames, taken) } else { None }
    }

    #[inline(never)]
    fn take_some<P>(&mut self, frames: &mut Vec<P>, taken: &mut Vec<P>) -> Option<usize> {
        let ports = &mut self.ports[..frames.len().min(FRAMES)];
        let port = ports.iter().copied().find(|&port| port != HERE);
        let others = ports.iter().filter(|&&other| Some(other) != port).count();
        let Some(port) = port else {
            self.has_any = false;
            return None;
        };
        let mut kept = 0;
        if others == 0 {
            std::mem::swap(frames, taken);
        } else {
            let mut next = 0;
            taken.extend(frames.extract_if(..ports.len(), |_| {
                let its = ports[next];
                ports[kept] = its;
                (next, kept) = (next + 1, kept + usize::from(its != port));
                its == port
            }));
        }
        ports[kept..].fill(HERE);
        Some(port.into())
    }
}
