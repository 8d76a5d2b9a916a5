//! Where a workspace's size comes from.

use std::process::Command;

use clearway::interop::BlasWorkspace;
use clearway::{Device, Runtime};
use clearway_testkit::{BlasVendor, StandIn, workspace_bytes};

use crate::rig::{MIB, PROVIDERS, Rig, Square};

const CUBLAS: &str = "CUBLAS_WORKSPACE_CONFIG";
const HIPBLAS: &str = "HIPBLAS_WORKSPACE_CONFIG";
const ROCBLAS: &str = "ROCBLAS_WORKSPACE_CONFIG";
const CUBLASLT: &str = "CUBLASLT_WORKSPACE_SIZE";
const HIPBLASLT: &str = "HIPBLASLT_WORKSPACE_SIZE";

fn device_of(stand_in: &StandIn) -> Device {
    Runtime::builder().driver(stand_in.backend()).build().unwrap().device(0).unwrap()
}

fn size(device: &Device, variables: &[(&str, &str)]) -> BlasWorkspace {
    BlasWorkspace::from_variables(device, |name| Some(variables.iter().find(|it| it.0 == name)?.1.to_owned()))
}

#[test]
fn pairs_are_multiplied_and_summed() {
    let device = device_of(&StandIn::new());
    for (value, bytes) in
        [(":4096:2:16:8", 8_519_680), (":0:0", 0), ("x:16:8, :y:1:2z:7", 130 << 10), ("9:4:2", 8 << 10)]
    {
        let size = size(&device, &[(CUBLAS, value)]);
        assert_eq!((size.bytes(), size.source, size.warnings), (bytes, CUBLAS, vec![]), "{value}");
    }
}

#[test]
fn malformed_value_gives_the_default_and_a_warning_that_names_its_variable() {
    let device = device_of(&StandIn::hip());
    let pairs =
        ["", "junk", ":4096", "4096:2", ":-1:2", ":é:2", ":99999999999999999999:1", ":18014398509481984:1"];
    let numbers = ["", "junk", "-1", "18014398509481984"];
    for (name, value) in
        pairs.map(|value| (HIPBLAS, value)).into_iter().chain(numbers.map(|value| (CUBLASLT, value)))
    {
        // A later variable does not step in for a malformed one.
        let size =
            size(&device, &[(name, value), (if name == HIPBLAS { ROCBLAS } else { HIPBLASLT }, "1:1:1")]);
        assert_eq!((size.blas_bytes, size.lt_bytes, size.source), (32 * MIB, 32 * MIB, "default"), "{value}");
        assert!(size.warnings.len() == 1 && size.warnings[0].starts_with(name), "{:?}", size.warnings);
    }
}

#[test]
fn first_variable_that_is_set_wins_and_amds_count_only_on_rocm() {
    let (cuda, hip) = (device_of(&StandIn::new()), device_of(&StandIn::hip()));
    let winner = |device, variables| (size(device, variables).bytes() >> 10, size(device, variables).source);
    let blas = [(CUBLAS, ":1:1"), (HIPBLAS, ":2:1"), (ROCBLAS, ":3:1")];
    assert_eq!(
        [0, 1, 2].map(|first| winner(&hip, &blas[first..])),
        [(1, CUBLAS), (2, HIPBLAS), (3, ROCBLAS)]
    );
    assert_eq!([0, 1].map(|first| winner(&cuda, &blas[first..])), [(1, CUBLAS), (32 << 10, "default")]);
    let lt = [(CUBLASLT, "5"), (HIPBLASLT, " 6 KiB"), (CUBLAS, ":1:1")];
    assert_eq!([0, 1].map(|first| winner(&hip, &lt[first..])), [(5, CUBLASLT), (6, HIPBLASLT)]);
    assert_eq!(winner(&cuda, &lt[1..]), (1, CUBLAS));
}

#[test]
fn default_goes_by_the_device() {
    let cuda = [((8, 9), 8_519_680), ((9, 0), 32 * MIB), ((12, 0), 32 * MIB)];
    let hip = [((9, 0), 32 * MIB), ((9, 4), 128 * MIB), ((9, 5), 128 * MIB), ((11, 0), 32 * MIB)];
    for (make, cases) in [(StandIn::new as fn() -> StandIn, &cuda[..]), (StandIn::hip, &hip[..])] {
        for &((major, minor), bytes) in cases {
            let stand_in = make();
            stand_in.set_capability(major, minor);
            assert_eq!(size(&device_of(&stand_in), &[]).bytes(), bytes, "{major}.{minor}");
        }
    }
    assert_eq!(size(&Rig::new(None, |builder| builder).device, &[]).bytes(), 8_519_680);
}

/// It runs itself again in a process that has the variables.
#[test]
fn variables_reach_each_library_and_the_setter_overrides_them() {
    if std::env::var(CUBLASLT).as_deref() != Ok("2048") {
        let output = Command::new(std::env::current_exe().unwrap())
            .args([
                "--exact",
                "sizes::variables_reach_each_library_and_the_setter_overrides_them",
                "--nocapture",
            ])
            .envs([(CUBLAS, "junk"), (CUBLASLT, "2048")])
            .output()
            .unwrap();
        let text = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success(), "{text}");
        return assert_eq!(
            text.matches("clearway: warning: CUBLAS_WORKSPACE_CONFIG is \"junk\"").count(),
            1,
            "{text}"
        );
    }
    Rig::on(BlasVendor::Cuda).run(|rig| {
        let stream = rig.stream();
        let mut square = Square::new(&stream, 2);
        let mut told = || {
            PROVIDERS.map(|provider| {
                square.queue(&clearway_math::Blas::new(&rig.device).prefer(provider), &stream).unwrap();
                (rig.counter("workspace_bytes"), workspace_bytes(&rig.device))
            })
        };
        assert_eq!(told(), [(32 * MIB, 32 * MIB), (2 * MIB, 32 * MIB)]);
        rig.blas.set_workspace_bytes(MIB);
        assert_eq!((told(), rig.blas.workspace().source), ([(MIB, MIB); 2], "setter"));
    });
}
