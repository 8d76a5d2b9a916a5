//! Programs that would race, and so must not compile. Each has a twin that differs only in the fault
//! and does compile, so that none fails for another reason.
//!
//! A write needs the buffer to itself:
//! ```
//! # fn f(stream: clearway::Stream, mut a: clearway::Buffer<u8>, b: clearway::Buffer<u8>) {
//! stream.run((&b, &mut a), |_| ());
//! stream.copy(&b, &mut a);
//! # }
//! ```
//! ```compile_fail,E0502
//! # fn f(stream: clearway::Stream, mut a: clearway::Buffer<u8>, b: clearway::Buffer<u8>) {
//! stream.run((&a, &mut a), |_| ());
//! # }
//! ```
//! ```compile_fail,E0502
//! # fn f(stream: clearway::Stream, mut a: clearway::Buffer<u8>, b: clearway::Buffer<u8>) {
//! stream.copy(&a, &mut a);
//! # }
//! ```
//!
//! A closure writes only what it declared as written:
//! ```
//! # fn f(stream: clearway::Stream, mut a: clearway::Buffer<u8>) {
//! stream.run(&mut a, |a| a[0] = 1);
//! # }
//! ```
//! ```compile_fail,E0594
//! # fn f(stream: clearway::Stream, mut a: clearway::Buffer<u8>) {
//! stream.run(&a, |a| a[0] = 1);
//! # }
//! ```
//!
//! A closure borrows nothing from its caller, and its slices do not outlive it:
//! ```
//! # fn f(stream: clearway::Stream, a: clearway::Buffer<u8>, mut sum: u8) {
//! let (sender, _receiver) = std::sync::mpsc::channel();
//! stream.run(&a, move |a| sum += a[0]);
//! stream.run(&a, move |a| sender.send(a.to_vec()).unwrap());
//! # }
//! ```
//! ```compile_fail,E0373
//! # fn f(stream: clearway::Stream, a: clearway::Buffer<u8>, mut sum: u8) {
//! stream.run(&a, |a| sum += a[0]);
//! # }
//! ```
//! ```compile_fail,E0521
//! # fn f(stream: clearway::Stream, a: clearway::Buffer<u8>) {
//! let (sender, _receiver) = std::sync::mpsc::channel();
//! stream.run(&a, move |a| sender.send(a).unwrap());
//! # }
//! ```
//!
//! A closure runs on another thread:
//! ```
//! # fn f(stream: clearway::Stream) {
//! let shared = std::sync::Arc::new(1);
//! stream.run((), move |()| drop(shared));
//! # }
//! ```
//! ```compile_fail,E0277
//! # fn f(stream: clearway::Stream) {
//! let shared = std::rc::Rc::new(1);
//! stream.run((), move |()| drop(shared));
//! # }
//! ```
//!
//! Elements are plain data:
//! ```
//! # fn f(stream: clearway::Stream) {
//! stream.zeros::<[u8; 4]>(1);
//! # }
//! ```
//! ```compile_fail,E0277
//! # fn f(stream: clearway::Stream) {
//! stream.zeros::<std::cell::Cell<u8>>(1);
//! # }
//! ```
//! ```compile_fail,E0277
//! # fn f(stream: clearway::Stream) {
//! stream.zeros::<&'static u8>(1);
//! # }
//! ```
//!
//! Launches, uninitialized buffers, raw frees and adopted streams are `unsafe`:
//! ```
//! # fn f(stream: clearway::Stream, runtime: clearway::Runtime) { unsafe {
//! stream.launch((), |_, ()| ());
//! stream.uninit::<u8>(1);
//! runtime.free_raw(0);
//! stream.device().adopt_stream(std::ptr::null_mut());
//! # } }
//! ```
//! ```compile_fail,E0133
//! # fn f(stream: clearway::Stream) {
//! stream.launch((), |_, ()| ());
//! # }
//! ```
//! ```compile_fail,E0133
//! # fn f(stream: clearway::Stream) {
//! stream.uninit::<u8>(1);
//! # }
//! ```
//! ```compile_fail,E0133
//! # fn f(runtime: clearway::Runtime) {
//! runtime.free_raw(0);
//! # }
//! ```
//! ```compile_fail,E0133
//! # fn f(stream: clearway::Stream) {
//! stream.device().adopt_stream(std::ptr::null_mut());
//! # }
//! ```
