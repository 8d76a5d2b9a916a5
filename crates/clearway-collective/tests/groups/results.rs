//! Each operation gives what a plain computation over all ranks' inputs does.

use std::fmt::Debug;

use clearway::{Category, Result};
use clearway_collective::{Element, Group, Mesh, Reduction, bf16, f16};
use clearway_testkit::Gate;

use crate::rig::{ALL, Kind, Rig, assert_refused, builder, each};

/// Small numbers, so that every type holds every result exactly.
fn numbers(rank: usize, len: usize) -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed((rank * 1_000_003 + len) as u64);
    (0..len).map(|_| f32::from(random.u8(0..4))).collect()
}

fn reduced(ranks: usize, len: usize, how: Reduction) -> Vec<f32> {
    let combine = |a: f32, b: f32| match how {
        Reduction::Product => a * b,
        Reduction::Max => a.max(b),
        Reduction::Min => a.min(b),
        _ => a + b,
    };
    let all = (0..ranks).map(|rank| numbers(rank, len));
    let totals = all.reduce(|a, b| a.into_iter().zip(b).map(|(a, b)| combine(a, b)).collect()).unwrap();
    totals
        .into_iter()
        .map(|total| if how == Reduction::Average { total / ranks as f32 } else { total })
        .collect()
}

fn reductions<T: Element + PartialEq + Debug>(
    group: &Group,
    len: usize,
    hows: &[Reduction],
    from: fn(f32) -> T,
) -> Result<()> {
    let (stream, rank, size) = (group.device().new_stream()?, group.rank(), group.size());
    let typed = |numbers: &[f32]| numbers.iter().copied().map(from).collect::<Vec<_>>();
    for &how in hows {
        let mut buffer = stream.upload(&typed(&numbers(rank, len)))?;
        group.all_reduce(&stream, &mut buffer, how)?;
        assert!(stream.download(&buffer)? == typed(&reduced(size, len, how)), "{how:?} of {buffer:?}");

        let input = stream.upload(&typed(&numbers(rank, len * size)))?;
        group.reduce_scatter(&stream, &input, &mut buffer, how)?;
        let wanted = typed(&reduced(size, len * size, how)[rank * len..][..len]);
        assert!(stream.download(&buffer)? == wanted, "{how:?} scattered into {buffer:?}");
    }
    Ok(())
}

fn movements(group: &Group, len: usize) -> Result<()> {
    let (stream, rank, size) = (group.device().new_stream()?, group.rank(), group.size());
    let (own, mut all) = (stream.upload(&numbers(rank, len))?, stream.zeros(len * size)?);
    group.all_gather(&stream, &own, &mut all)?;
    assert!(
        stream.download(&all)? == (0..size).flat_map(|of| numbers(of, len)).collect::<Vec<_>>(),
        "all_gather"
    );

    group.all_to_all(&stream, &stream.upload(&numbers(rank, len * size))?, &mut all)?;
    let shares = (0..size).flat_map(|of| numbers(of, len * size)[rank * len..][..len].to_vec());
    assert!(stream.download(&all)? == shares.collect::<Vec<_>>(), "all_to_all");

    let mut buffer = stream.upload(&numbers(rank, len))?;
    group.broadcast(&stream, &mut buffer, size - 1)?;
    assert!(stream.download(&buffer)? == numbers(size - 1, len), "broadcast");
    group.barrier(&stream)?;
    if size == 1 {
        return stream.synchronize();
    }
    // Each rank's message has a length of its own.
    let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
    let mut received = stream.zeros(len * previous)?;
    group.exchange(&stream, &stream.upload(&numbers(rank, len * rank))?, next, &mut received, previous)?;
    assert!(stream.download(&received)? == numbers(previous, len * previous), "exchange");

    if rank == 0 {
        (1..size).try_for_each(|to| group.send(&stream, &own, to))?;
    } else {
        group.receive(&stream, &mut buffer, 0)?;
        assert!(stream.download(&buffer)? == numbers(0, len), "receive");
    }
    stream.synchronize()
}

/// For up to four ranks. `long` is the length of the largest buffer that it tries.
pub(crate) fn every_operation(group: &Group, long: usize) -> Result<()> {
    use Reduction::*;
    for len in [0, 1, 5, long] {
        movements(group, len)?;
        reductions(group, len, &[Sum], |number| number)?;
    }
    let (whole, floating) = (&[Sum, Product, Max, Min], &[Sum, Product, Max, Min, Average]);
    reductions(group, 7, whole, |number| number as i8)?;
    reductions(group, 7, whole, |number| number as u8)?;
    reductions(group, 7, whole, |number| number as i32)?;
    reductions(group, 7, whole, |number| number as u32)?;
    reductions(group, 7, whole, |number| number as i64)?;
    reductions(group, 7, whole, |number| number as u64)?;
    reductions(group, 7, whole, f64::from)?;
    reductions(group, 7, floating, |number| number)?;
    reductions(group, 7, floating, f16::from_f32)?;
    reductions(group, 7, floating, bf16::from_f32)
}

/// For six ranks, or four.
pub(crate) fn mesh_sums(world: &Group) -> Result<()> {
    let (columns, stream) = (world.size() / 2, world.device().new_stream()?);
    let (row, column) = (world.rank() / columns, world.rank() % columns);
    let mesh = Mesh::new(world, ("replica", 2), ("shard", columns))?;
    assert_eq!(mesh.outer().members(), [column, columns + column]);
    assert_eq!(mesh.inner().members(), (row * columns..(row + 1) * columns).collect::<Vec<_>>());
    assert_eq!((mesh.outer().rank(), mesh.inner().rank()), (row, column));

    let nested = mesh.inner().split("pair", usize::MAX - column / 2)?;
    let again = world.split("shard", 7)?;
    assert_eq!(nested.name(), format!("shard[{row}]/pair[{}]", usize::MAX - column / 2));
    assert_eq!(again.name(), "shard#2[7]");
    for group in [mesh.outer(), mesh.inner(), &nested, &again] {
        let mut bits = stream.upload(&[1u32 << world.rank()])?;
        group.all_reduce(&stream, &mut bits, Reduction::Sum)?;
        assert_eq!(stream.download(&bits)?, [group.members().iter().map(|member| 1 << member).sum::<u32>()]);
    }
    Ok(())
}

#[test]
fn every_operation_gives_the_right_data_for_every_type_and_size() {
    for (kind, ranks, checks) in [
        (Kind::Host, 1, false),
        (Kind::Host, 3, true),
        (Kind::Nccl, 1, false),
        (Kind::Nccl, 3, true),
        (Kind::Rccl, 4, false),
    ] {
        let rig = Rig::with(kind, ranks, builder().check(checks));
        rig.run(|group| every_operation(group, 2500).unwrap());
        assert_eq!(rig.devices[0].checker().races(), []);
    }
}

#[test]
fn every_operation_gives_the_right_data_among_the_gpus_of_a_job() {
    Rig::job(Kind::Nccl, 3).run(|group| every_operation(group, 2500).unwrap());
    Rig::job(Kind::Rccl, 4).run(|world| mesh_sums(world).unwrap());
}

#[test]
fn a_mesh_and_its_sub_groups_reduce_over_their_own_members() {
    for kind in ALL {
        Rig::new(kind, 6).run(|world| mesh_sums(world).unwrap());
    }
}

#[test]
fn the_host_wraps_integers_keeps_nan_and_sums_halves_in_single_precision() {
    Rig::new(Kind::Host, 3).run(|group| {
        let (stream, rank) = (group.device().new_stream().unwrap(), group.rank());
        let mut bytes = stream.upload(&[100i8]).unwrap();
        let mut floats = stream.upload(&[[1.0, f32::NAN, 2.0][rank]]).unwrap();
        let mut halves = stream.upload(&[bf16::from_f32([256.0, 1.0, 1.0][rank])]).unwrap();
        group.all_reduce(&stream, &mut bytes, Reduction::Sum).unwrap();
        group.all_reduce(&stream, &mut floats, Reduction::Max).unwrap();
        group.all_reduce(&stream, &mut halves, Reduction::Sum).unwrap();
        assert_eq!(stream.download(&bytes).unwrap(), [44]);
        assert!(stream.download(&floats).unwrap()[0].is_nan());
        assert_eq!(stream.download(&halves).unwrap(), [bf16::from_f32(258.0)]);
    });
}

#[test]
fn a_groups_operations_keep_their_order_across_streams() {
    for kind in ALL {
        let rig = Rig::new(kind, 2);
        let (gate, world) = (Gate::new(), rig.world());
        let queued = each(&world, |group| {
            let streams = [(); 2].map(|()| group.device().new_stream().unwrap());
            if group.rank() == 0 {
                let hold = gate.host_function();
                streams[0].run((), |()| hold()).unwrap();
            }
            [0, 1].map(|at| {
                let mut buffer = streams[at].upload(&[10u32.pow(at as u32)]).unwrap();
                group.all_reduce(&streams[at], &mut buffer, Reduction::Sum).unwrap();
                (streams[at].clone(), buffer)
            })
        });
        assert!(
            queued[0][1].0.synchronize_timeout(crate::rig::BRIEF / 4).is_err(),
            "the second overtook the first"
        );
        gate.open();
        for rank in queued {
            assert_eq!(rank.map(|(stream, buffer)| stream.download(&buffer).unwrap()[0]), [2, 20]);
        }
    }
}

#[test]
fn a_pending_collective_outlives_its_buffers_and_its_group() {
    for kind in ALL {
        let rig = Rig::new(kind, 2);
        let [first, second] = <[Group; 2]>::try_from(rig.world()).unwrap();
        let stream = first.device().new_stream().unwrap();
        let (input, mut output) = (stream.upload(&[7u32; 128]).unwrap(), stream.zeros(256).unwrap());
        first.all_gather(&stream, &input, &mut output).unwrap();
        drop((first, input, output));
        let other = rig.devices[0].new_stream().unwrap();
        let scribbles: Vec<_> = (0..8).map(|_| other.upload(&[9u32; 128]).unwrap()).collect();
        other.synchronize().unwrap();
        assert!(!stream.is_idle().unwrap(), "it ended before the other rank came");

        let late = second.device().new_stream().unwrap();
        let mut all = late.zeros(256).unwrap();
        second.all_gather(&late, &late.upload(&[8u32; 128]).unwrap(), &mut all).unwrap();
        assert_eq!(late.download(&all).unwrap(), [[7; 128], [8; 128]].concat());
        stream.synchronize().unwrap();
        assert!(scribbles.iter().all(|buffer| other.download(buffer).unwrap() == [9; 128]));
    }
}

#[test]
fn a_wrong_argument_is_refused_and_leaves_the_group_in_step() {
    let rig = Rig::new(Kind::Host, 2);
    rig.run(|group| {
        let stream = group.device().new_stream().unwrap();
        let (three, mut four) = (stream.zeros::<u32>(3).unwrap(), stream.upload(&[1u32; 4]).unwrap());
        if group.rank() == 0 {
            let foreign = rig.devices[1].new_stream().unwrap();
            assert_refused(group.all_gather(&stream, &three, &mut four), "make it 6");
            assert_refused(group.reduce_scatter(&stream, &three, &mut four, Reduction::Sum), "make it 8");
            assert_refused(group.all_to_all(&stream, &three, &mut four), "input of 3");
            assert_refused(group.all_reduce(&stream, &mut four, Reduction::Average), "cannot average u32");
            assert_refused(group.broadcast(&stream, &mut four, 2), "from 0 to 1");
            assert_refused(group.send(&stream, &three, 0), "its own rank");
            assert_refused(group.barrier(&foreign), "stream of host:1");
            assert_refused(group.send(&stream, &foreign.zeros::<u32>(1).unwrap(), 1), "buffer of host:1");
            assert_refused(group.set_timeout(std::time::Duration::ZERO), "zero");
            assert_refused(Mesh::new(group, ("a", usize::MAX), ("b", 2)), "product is 2");
            assert_refused(
                group.device().capture(|stream| group.barrier(stream)).map(drop),
                "cannot be captured",
            );
        }
        group.all_reduce(&stream, &mut four, Reduction::Sum).unwrap();
        assert_eq!(stream.download(&four).unwrap(), [2; 4]);
        let ledger = group.device().ledger().unwrap();
        assert_eq!(ledger.categories.get(&Category::Collective).unwrap_or(&0), &0);
    });
}
