//! Ranks find each other by an id or by their launcher's variables, within a deadline.

use std::io::{Read, Write};
use std::net::TcpListener;

use clearway::Category;
use clearway::CollectiveErrorKind::Timeout;
use clearway_collective::{GroupId, GroupOptions};
use clearway_testkit::eventually;

use crate::failures::sum;
use crate::rig::{ALL, BRIEF, GPUS, Kind, Rig, assert_refused, each, failure, job, torchrun};

#[test]
fn ranks_join_by_an_id_that_has_passed_through_text() {
    for kind in ALL {
        let rig = Rig::new(kind, 3);
        let text = format!("{}\n", GroupId::new(&rig.devices[0]).unwrap());
        each(&rig.devices, |device| {
            let group =
                GroupOptions::new().join(device, &text.parse().unwrap(), 2 - device.ordinal(), 3).unwrap();
            assert_eq!(group.rank(), 2 - device.ordinal());
            assert_eq!(sum(&group, &device.new_stream().unwrap()).unwrap(), [3]);
        });
    }
}

#[test]
fn joining_gives_up_on_an_absent_rank() {
    for kind in ALL {
        let rig = Rig::new(kind, 2);
        let id = GroupId::new(&rig.devices[0]).unwrap();
        let error = failure(
            GroupOptions::new().name("lonely").timeout(BRIEF).join(&rig.devices[0], &id, 0, 2),
            Timeout,
        );
        assert_eq!((&*error.group, error.operation), ("lonely", "join"));
        assert_eq!(error.ranks, [1]);
        eventually("it is aborted", || kind == Kind::Host || rig.library().counter("aborts") == 1);
    }
}

#[test]
fn a_failed_set_up_is_aborted_before_its_stream_and_buffer_are_let_go() {
    let rig = Rig::new(Kind::Nccl, 2);
    let (device, id) = (&rig.devices[0], GroupId::new(&rig.devices[0]).unwrap());
    // Rank 1 has come and gone, so rank 0 joins, and waits in its first collective.
    failure(GroupOptions::new().timeout(BRIEF).join(&rig.devices[1], &id, 1, 2), Timeout);
    eventually("rank 1 is aborted", || rig.library().counter("aborts") == 1);
    rig.library().hang_aborts(true);
    std::thread::scope(|scope| {
        let joining = scope.spawn(|| GroupOptions::new().timeout(BRIEF * 10).join(device, &id, 0, 2));
        eventually("the abort has begun", || {
            device.library_waits().iter().any(|wait| wait.call == "ncclCommAbort")
        });
        std::thread::sleep(BRIEF);
        let held = device.ledger().unwrap().categories.get(&Category::Collective).copied();
        rig.library().hang_aborts(false);
        assert_ne!(held.unwrap_or(0), 0);
        failure(joining.join().unwrap(), Timeout);
    });
}

#[test]
fn threads_of_a_host_device_split_different_groups_at_once() {
    let rig = Rig::new(Kind::Host, 2);
    let groups: Vec<_> = ["a", "b", "c", "d"]
        .into_iter()
        .flat_map(|name| GroupOptions::new().name(name).local(&rig.devices).unwrap())
        .collect();
    each(&groups, |group| (0..50).for_each(|_| assert_eq!(group.split("part", 0).unwrap().size(), 2)));
}

#[test]
fn a_rank_asks_again_after_an_answer_that_was_cut_short() {
    let (rig, stranger) = (Rig::new(Kind::Nccl, 2), TcpListener::bind("127.0.0.1:0").unwrap());
    let port = stranger.local_addr().unwrap().port();
    let join = |rank: usize| {
        let job = job(&format!("RANK={rank} WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT={}", port - 1))?;
        GroupOptions::new().join_job(&rig.devices[rank], &job)
    };
    std::thread::scope(|scope| {
        let second = scope.spawn(|| join(1));
        let mut caller = stranger.accept().unwrap().0;
        caller.read_exact(&mut [0; 24]).and_then(|()| caller.write_all(b"clear")).unwrap();
        drop((stranger, caller));
        // Another test's child process holds a copy of the listener from its fork until its exec.
        eventually("the port is free", || TcpListener::bind(("127.0.0.1", port)).is_ok());
        join(0).and(second.join().unwrap()).unwrap();
    });
}

#[test]
fn gpus_meet_at_torchruns_address() {
    for kind in GPUS {
        let (rig, variables) = (Rig::new(kind, 3), torchrun(3));
        each(&rig.devices, |device| {
            let job = job(&format!("{variables} RANK={}", device.ordinal())).unwrap();
            for name in ["first", "second"] {
                let group = GroupOptions::new().name(name).join_job(device, &job).unwrap();
                assert_eq!(sum(&group, &device.new_stream().unwrap()).unwrap(), [3]);
            }
        });
    }
}

#[test]
fn the_meeting_names_who_is_absent_and_admits_no_rank_of_another_run() {
    let (rig, variables) = (Rig::new(Kind::Nccl, 2), torchrun(2));
    each(&rig.devices, |device| {
        let rank = device.ordinal();
        let job = job(&format!("{variables} RANK={rank} TORCHELASTIC_RESTART_COUNT={rank}")).unwrap();
        assert_eq!(
            failure(GroupOptions::new().timeout(BRIEF).join_job(device, &job), Timeout).ranks,
            [1 - rank]
        );
    });
}

#[test]
fn each_launchers_variables_give_the_place_in_the_job() {
    for (variables, place) in [
        ("", (0, 1, 0)),
        ("RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2", (5, 8, 1)),
        ("OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=1", (3, 4, 1)),
        ("PMI_RANK=1 PMI_SIZE=2 WORLD_SIZE=", (1, 2, 1)),
        ("SLURM_PROCID=9 SLURM_STEP_NUM_TASKS=16 SLURM_LOCALID=2", (9, 16, 2)),
    ] {
        let job = job(variables).unwrap();
        assert_eq!((job.rank(), job.size(), job.local_rank()), place, "{variables}");
    }
    assert_refused(job("RANK=2 WORLD_SIZE=2"), "RANK is \"2\"");
    assert_refused(job("RANK=2"), "WORLD_SIZE is not set");
    assert_refused(job("RANK=0 WORLD_SIZE=many"), "WORLD_SIZE is \"many\"");
    assert_refused(job("RANK=0 WORLD_SIZE=2 MASTER_ADDR=localhost MASTER_PORT=65535"), "MASTER_PORT");
}

#[test]
fn what_cannot_be_joined_is_refused_with_a_next_step() {
    let (host, gpu, options) = (Rig::new(Kind::Host, 1), Rig::new(Kind::Nccl, 1), GroupOptions::new());
    let (device, of_two) = (&host.devices[0], job("RANK=0 WORLD_SIZE=2").unwrap());
    let id = GroupId::new(device).unwrap();
    let foreign = format!("clearway1-host-{}", "0".repeat(256)).parse().unwrap();
    assert_refused(options.local(&[]), "needs a device");
    assert_refused(options.local(&[device.clone(), device.clone()]), "given twice");
    assert_refused(options.local(&[device.clone(), gpu.devices[0].clone()]), "another backend");
    assert_refused(options.join(device, &id, 2, 2), "rank 2 of 2");
    assert_refused(options.join(device, &id, 0, usize::MAX), "a size up to");
    assert_refused(options.join(device, &foreign, 0, 2), "another process");
    assert_refused(options.join_job(device, &of_two), "mpirun");
    assert_refused(options.join_job(&gpu.devices[0], &of_two), "set MASTER_ADDR");
    assert_refused(id.to_string()[..100].parse::<GroupId>(), "not a group's id");
    assert_eq!(options.join_job(device, &job("").unwrap()).unwrap().size(), 1);
}

#[test]
fn the_text_of_an_id_of_version_1_still_reads() {
    let digits = format!("00017f80ff{}a5", "0".repeat(244));
    for text in ["cuda", "hip", "host"].map(|family| format!("clearway1-{family}-{digits}")) {
        assert_eq!(text.parse::<GroupId>().unwrap().to_string(), text);
    }
    assert_refused(format!("clearway2-cuda-{digits}").parse::<GroupId>(), "not a group's id");
}
