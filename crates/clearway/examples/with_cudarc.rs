//! Clearway's buffers in a copy, a kernel launch and a product of cudarc's. It needs a CUDA device:
//!
//! `cargo run -p clearway --example with_cudarc --features cudarc/cuda-12080,cudarc/dynamic-loading,cudarc/cublas,cudarc/nvrtc`

use std::error::Error;

use clearway::cudarc::CudarcStream;
use clearway::{Category, Device};
use cudarc::cublas::sys::cublasOperation_t::CUBLAS_OP_N;
use cudarc::cublas::sys::cublasSetWorkspace_v2;
use cudarc::cublas::{CudaBlas, Gemm, GemmConfig};
use cudarc::driver::{CudaContext, DevicePtrMut, DeviceSlice, LaunchConfig, PushKernelArg};
use cudarc::nvrtc::Ptx;

/// Each thread of one block copies one float.
const KERNEL: &str = "
.version 7.0
.target sm_50
.address_size 64
.visible .entry copy(.param .u64 from, .param .u64 to) {
    .reg .u32 %thread;
    .reg .u64 %from, %to, %offset;
    .reg .f32 %value;
    ld.param.u64 %from, [from];
    ld.param.u64 %to, [to];
    mov.u32 %thread, %tid.x;
    mul.wide.u32 %offset, %thread, 4;
    add.u64 %from, %from, %offset;
    add.u64 %to, %to, %offset;
    ld.f32 %value, [%from];
    st.f32 [%to], %value;
    ret;
}";

/// The square of a 2 x 2 matrix, and a kernel's copy of it.
pub(crate) fn square(device: &Device, matrix: &[f32; 4]) -> Result<[Vec<f32>; 2], Box<dyn Error>> {
    let context = CudaContext::new(device.ordinal())?;
    let cuda = context.new_stream()?;
    let blas = CudaBlas::new(cuda.clone())?;
    let kernel = context.load_module(Ptx::from_src(KERNEL))?.load_function("copy")?;

    // SAFETY: `cuda` is never captured.
    let stream = unsafe { CudarcStream::new(device, &cuda) }?;
    let (mut a, mut product, mut copy) = (stream.zeros::<f32>(4)?, stream.zeros(4)?, stream.zeros::<f32>(4)?);
    let mut workspace = stream.in_category(Category::Workspace).zeros::<u8>(4 << 20)?;

    // SAFETY: the copy is on `cuda`.
    unsafe { stream.lend(&mut a, |mut a| cuda.memcpy_htod(matrix, &mut a)) }??;

    let (transa, transb) = (CUBLAS_OP_N, CUBLAS_OP_N);
    let shape =
        GemmConfig { transa, transb, m: 2, n: 2, k: 2, alpha: 1.0, beta: 0.0, lda: 2, ldb: 2, ldc: 2 };
    // SAFETY: `blas` queues on `cuda`, each matrix has 2 x 2 elements, and no later product uses the workspace.
    unsafe {
        stream.lend((&a, &mut product, &mut workspace), |(a, mut product, mut workspace)| {
            let address = workspace.device_ptr_mut(&cuda).0;
            cublasSetWorkspace_v2(*blas.handle(), address as _, workspace.len()).result()?;
            blas.gemm(shape, &a, &a, &mut product)
        })
    }??;

    let threads = LaunchConfig { grid_dim: (1, 1, 1), block_dim: (4, 1, 1), shared_mem_bytes: 0 };
    // SAFETY: the kernel is on `cuda`, and takes two pointers to four floats, of which it writes the second.
    unsafe {
        stream.lend((&product, &mut copy), |(from, mut to)| {
            cuda.launch_builder(&kernel).arg(&from).arg(&mut to).launch(threads)
        })
    }??;

    // Any other stream waits for cudarc's work by itself.
    let other = device.new_stream()?;
    Ok([other.download(&product)?, other.download(&copy)?])
}

#[cfg(not(test))]
fn main() -> Result<(), Box<dyn Error>> {
    let [product, copy] = square(&Device::open(0)?, &[1.0, 2.0, 3.0, 4.0])?;
    println!("the product is {product:?}, and its copy {copy:?}");
    Ok(())
}
