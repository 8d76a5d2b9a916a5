//! A group has one tuning choice, whatever each rank measures, has stored or never meets.

use std::time::Duration;

use clearway::CollectiveErrorKind::{Mismatch, Timeout};
use clearway::tune::{Candidate, Operation, Source};
use clearway::{Device, Result, Stream};
use clearway_collective::{Group, Reduction};
use clearway_math::{Blas, Epilogue, Gemm};
use clearway_testkit::PATIENCE;

use crate::rig::{BRIEF, Kind, Rig, builder, each, failure};

/// Only `name` is in its text, so ranks can have the same key and different devices' worth of times.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Nap {
    pub(crate) name: &'static str,
    pub(crate) candidates: &'static [&'static str],
    pub(crate) fastest: &'static str,
}

impl Nap {
    pub(crate) fn new(fastest: &'static str) -> Self {
        Self { name: "nap", candidates: &["small", "large"], fastest }
    }
}

impl Operation for Nap {
    const NAME: &str = "nap";
    type Algorithm = Duration;
    type Scratch = ();
    type Error = clearway::Error;

    fn describe(&self) -> String {
        self.name.to_owned()
    }

    fn library(&self, _: &Device) -> Result<String> {
        Ok("naps 1".to_owned())
    }

    fn candidates(&self, _: &Stream) -> Result<Vec<Candidate<Duration>>> {
        let time = |name| Duration::from_millis(if name == self.fastest { 0 } else { 100 });
        let candidate = |(at, &name): (usize, &&'static str)| {
            Candidate::new(name, time(name)).workspace(1024u64 << at).one_kernel(true)
        };
        Ok(self.candidates.iter().enumerate().map(candidate).collect())
    }

    fn scratch(&self, _: &Stream) -> Result<()> {
        Ok(())
    }

    fn trial(&self, stream: &Stream, &time: &Duration, (): &mut ()) -> Result<()> {
        stream.run((), move |()| std::thread::sleep(time))
    }
}

/// A collective whose size follows from the choice, so that it fails if the ranks differ.
fn use_choice(group: &Group, stream: &Stream, nap: &Nap) -> String {
    let choice = group.tune(stream, nap).unwrap();
    let mut scratch = stream.zeros::<u8>(choice.workspace_bytes() as usize).unwrap();
    group.all_reduce(stream, &mut scratch, Reduction::Sum).and_then(|()| stream.synchronize()).unwrap();
    choice.name().to_owned()
}

/// A runtime for each rank, as in a process of its own.
fn separate_ranks(builders: impl IntoIterator<Item = clearway::Builder>) -> Vec<Group> {
    let device =
        |builder: clearway::Builder| builder.tuning_time(PATIENCE).build().unwrap().device(0).unwrap();
    clearway_collective::GroupOptions::new()
        .local(&builders.into_iter().map(device).collect::<Vec<_>>())
        .unwrap()
}

#[test]
fn eight_ranks_that_measure_differently_always_use_one_choice() {
    each(&separate_ranks((0..8).map(|_| builder())), |group| {
        let stream = group.device().new_stream().unwrap();
        let nap = Nap::new(if group.rank() < 3 { "small" } else { "large" });
        assert_eq!(use_choice(group, &stream, &nap), "small");
        group.agree(&stream).unwrap();
        assert_eq!(stream.tune(&nap).unwrap().name(), "large");
        assert_eq!(use_choice(group, &stream, &nap), "large");
    });
}

#[test]
fn ranks_agree_though_one_has_it_stored_and_one_never_meets_it() {
    let (folder, nap) = (tempfile::tempdir().unwrap(), Nap::new("large"));
    let with_file = || builder().tuning_time(PATIENCE).tuning_file(Some(folder.path().join("tuning.jsonl")));
    let earlier = with_file().build().unwrap().device(0).unwrap().new_stream().unwrap();
    assert_eq!(earlier.tune(&nap).unwrap().source(), Source::Search);
    drop(earlier);
    clearway_testkit::eventually("it is stored", || {
        folder.path().join("tuning.jsonl").metadata().is_ok_and(|file| file.len() > 0)
    });

    let stats = each(&separate_ranks([with_file(), builder(), builder()]), |group| {
        let stream = group.device().new_stream().unwrap();
        if group.rank() < 2 {
            group.tune(&stream, &nap).unwrap();
        }
        group.agree(&stream).unwrap();
        group.agree(&stream).unwrap();
        assert_eq!(use_choice(group, &stream, &nap), "large");
        group.device().tuning_stats().trials > 0
    });
    assert_eq!(stats, [false, true, false]);
}

#[test]
fn a_search_that_a_pending_collective_put_off_is_made_when_the_group_agrees() {
    let rig = Rig::with(Kind::Nccl, 2, builder().tuning_time(PATIENCE));
    let (world, nap) = (rig.world(), Nap::new("large"));
    let streams = each(&rig.devices, |device| device.new_stream().unwrap());
    world[0].barrier(&streams[0]).unwrap();
    assert_eq!(world[0].tune(&streams[0], &nap).unwrap().name(), "small");
    assert_eq!(rig.devices[0].tuning_stats().trials, 0);
    world[1].barrier(&streams[1]).unwrap();
    std::thread::sleep(BRIEF);
    each(&world, |group| {
        group.agree(&streams[group.rank()]).unwrap();
        assert_eq!(use_choice(group, &streams[group.rank()], &nap), "large");
    });
}

#[test]
fn a_rank_that_skips_the_agreement_is_named() {
    let world = separate_ranks([builder(), builder()]);
    world[0].set_timeout(BRIEF).unwrap();
    let error = failure(world[0].agree(&world[0].device().new_stream().unwrap()), Timeout);
    assert_eq!((error.operation, error.ranks), ("agree", vec![1]));
}

#[test]
fn only_a_candidate_that_every_voter_has_can_win() {
    each(&separate_ranks((0..3).map(|_| builder())), |group| {
        let (stream, is_short) = (group.device().new_stream().unwrap(), group.rank() == 2);
        let nap =
            Nap { candidates: if is_short { &["small"] } else { &["small", "large"] }, ..Nap::new("large") };
        let apart = Nap { name: "apart", candidates: if is_short { &["a"] } else { &["b"] }, fastest: "" };
        group.tune(&stream, &nap).and(group.tune(&stream, &apart)).unwrap();
        assert!(failure(group.agree(&stream), Mismatch).message.contains("nap (apart)"));
        assert_eq!(use_choice(group, &stream, &nap), "small");
    });
}

#[test]
fn a_tuned_product_uses_the_groups_choice() {
    let choices = each(&separate_ranks([builder(), builder()]), |group| {
        let (stream, blas) = (group.device().new_stream().unwrap(), Blas::new(group.device()).tuned());
        let gemm = Gemm::new(33, 35, 37);
        let product = blas.operation::<f32>(&gemm, Epilogue::new()).unwrap();
        if group.rank() == 1 {
            group.tune(&stream, &product).unwrap();
        }
        group.agree(&stream).unwrap();
        let choice = group.tune(&stream, &product).unwrap().name().to_owned();
        let (a, mut c) = (stream.upload(&[1.0f32; 37 * 35]).unwrap(), stream.zeros(33 * 35).unwrap());
        blas.gemm(&stream, &gemm, &a, &a, &mut c).unwrap();
        assert_eq!(stream.download(&c).unwrap(), [37.0; 33 * 35]);
        (choice, group.device().tuning_stats().searches)
    });
    assert_eq!(choices[0].0, choices[1].0);
    assert_eq!((choices[0].1, choices[1].1), (0, 1));
}
