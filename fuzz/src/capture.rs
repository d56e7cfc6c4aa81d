//! Any file is read to its end or to an error, in frames of bounded size.

// The reader belongs to the `sidelane` binary, which would bring DPDK with it.
#[path = "../../dataplane/src/replay/link.rs"]
mod link;
#[path = "../../dataplane/src/replay/capture.rs"]
#[expect(dead_code, reason = "only replay looks at where a frame came from")]
mod reader;

use reader::{CaptureFile, LARGEST_FRAME};

pub fn run(content: &[u8]) {
    let Ok(mut capture) = CaptureFile::open(content) else { return };
    while let Ok(Some(record)) = capture.next_record() {
        let frame = record.frame.unwrap_or_default();
        assert!(frame.len() + record.missing <= LARGEST_FRAME + 14);
        assert!(u32::try_from(record.time.as_secs()).is_ok());
        assert!(!link::has_headers(&frame) || frame.len() >= 14 + 14);
    }
}
