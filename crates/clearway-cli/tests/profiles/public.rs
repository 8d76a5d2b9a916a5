//! Other people's traces, against the figures that an independent script published for them.

use std::path::Path;

use crate::profiler::Report;

/// The rows of the Markdown table whose header starts with `header`.
fn table<'a>(page: &'a str, header: &str) -> Vec<Vec<&'a str>> {
    let rows = page[page.find(header).unwrap()..].lines().skip(2).take_while(|line| line.starts_with('|'));
    rows.map(|row| row.split('|').skip(1).map(str::trim).collect()).collect()
}

#[test]
#[ignore = "reads ../shared, which is no part of the repository"]
fn counts_and_totals_are_the_published_ones_and_only_the_uncached_trace_is_flagged() {
    let public = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared/public");
    let page = std::fs::read_to_string(public.join("README.md")).expect("../shared/public/README.md");
    let (counts, calls) = (table(&page, "| File | Events | Rank |"), table(&page, "| File | Syncs |"));
    assert!(counts.len() > 20 && counts.len() == calls.len());
    for (counts, calls) in counts.iter().zip(&calls) {
        let name = counts[0];
        let report = Report::of(public.join(format!("profiles/{name}.json.gz")));
        for (field, published) in [
            ("/profiles/events", counts[1]),
            ("/profiles/kernels", counts[7]),
            ("/profiles/collectives", counts[8]),
            ("/profiles/memory_events", counts[11]),
            ("/calls/device_sync/count", calls[1]),
            ("/calls/device_sync/total_ns", calls[2]),
            ("/calls/free/count", calls[4]),
            ("/calls/free/total_ns", calls[5]),
            ("/calls/free/max_ns", calls[6]),
            ("/calls/malloc/count", calls[8]),
            ("/calls/malloc/total_ns", calls[9]),
        ] {
            assert_eq!(report.0.pointer(field).unwrap().to_string(), published, "{field} of {name}");
        }
        let expected: &[&str] = if name.ends_with("no-caching") { &["caching-off"] } else { &[] };
        assert_eq!(report.kinds("findings"), expected, "{name}");
        assert_eq!(report.kinds("notes").contains(&"start-up"), name.ends_with("cold-start"), "{name}");
    }
    // One of these ranks comes last to 18 of 21 collectives, by some 2 ms.
    Report::of(public.join("profiles/rocm-four-ranks-merged.json.gz"))
        .assert_says("notes", "waited for rank 3");
    Report::of(public.join("profiles/dlrm-v100-8-ranks")).assert_clean();
}
