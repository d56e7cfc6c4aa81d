//! Limits each kind of message by itself, so that a flood of one hides no other.

use std::collections::HashMap;
use std::fmt::Debug;
use std::sync::LazyLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tracing::callsite::Identifier;
use tracing::field::Field;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::Layer;
use tracing_subscriber::layer::Context;

/// The messages that one place in the code may log in one `PERIOD`.
const MOST: u64 = 100;
const PERIOD: Duration = Duration::from_secs(5);

/// By place in the code: when its period began, and its messages since.
static COUNTS: LazyLock<Mutex<HashMap<Identifier, (Instant, u64)>>> = LazyLock::new(Mutex::default);
static SUPPRESSED: AtomicU64 = AtomicU64::new(0);

/// The messages that have been left out.
pub fn suppressed() -> u64 {
    SUPPRESSED.load(Relaxed)
}

pub struct Limit;

impl<S: Subscriber> Layer<S> for Limit {
    fn event_enabled(&self, event: &Event<'_>, _: Context<'_, S>) -> bool {
        // Whoever turns on debugging wants every message.
        if *event.metadata().level() >= Level::DEBUG {
            return true;
        }
        let (place, now) = (event.metadata().callsite(), Instant::now());
        let mut counts = COUNTS.lock();
        let (start, count) = counts.entry(place.clone()).or_insert((now, 0));
        // A period with too many messages lasts until its report, which needs the count.
        if *count <= MOST && now >= *start + PERIOD {
            (*start, *count) = (now, 0);
        }
        *count += 1;
        if *count == MOST + 1 && report_later(place, *start + PERIOD, event).is_err() {
            *count = 0;
        }
        SUPPRESSED.fetch_add((*count > MOST).into(), Relaxed);
        *count <= MOST
    }
}

fn report_later(place: Identifier, end: Instant, event: &Event<'_>) -> std::io::Result<()> {
    let mut first = String::new();
    event.record(&mut |field: &Field, value: &dyn Debug| {
        if field.name() == "message" {
            first = format!("{value:?}");
        }
    });
    let report = move || {
        thread::sleep(end.saturating_duration_since(Instant::now()));
        let count = COUNTS.lock().remove(&place).map_or(0, |(_, count)| count - MOST);
        tracing::warn!(count, first, "messages of one kind were left out");
    };
    thread::Builder::new().name("log".into()).spawn(report).map(drop)
}
