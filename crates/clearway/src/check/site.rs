//! Which line of the user's program a call stands for.

use std::cell::Cell;
use std::marker::PhantomData;
use std::panic::Location;

/// A line of the user's program.
pub(crate) type Site = &'static Location<'static>;

thread_local!(static OUTERMOST: Cell<Option<Site>> = const { Cell::new(None) });

/// A call of the public API, and where it was made.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Call {
    pub name: &'static str,
    pub site: Site,
}

impl Call {
    #[inline]
    #[track_caller]
    pub(crate) fn here(name: &'static str) -> Self {
        Self { name, site: OUTERMOST.get().unwrap_or(Location::caller()) }
    }
}

/// While one exists, this thread's launches, collectives and waits are reported at one line.
///
/// It is for a library, whose users want to read their own line and not the library's. Unlike
/// `#[track_caller]` alone, it reaches through closures and function pointers. Of several, the first counts.
///
/// ```
/// #[track_caller]
/// fn sum(stream: &clearway::Stream, parts: &[clearway::Buffer<u32>]) -> clearway::Result<u32> {
///     let _site = clearway::check::CallSite::enter();
///     parts.iter().map(|part| Ok(stream.download(part)?.iter().sum::<u32>())).sum()
/// }
/// ```
#[derive(Debug)]
#[must_use = "it ends when it is dropped"]
pub struct CallSite {
    is_outermost: bool,
    _of_this_thread: PhantomData<*const ()>,
}

impl CallSite {
    /// The line is that of this call or, in a `#[track_caller]` function, of its caller.
    #[inline]
    #[track_caller]
    pub fn enter() -> Self {
        let is_outermost = OUTERMOST.get().is_none();
        if is_outermost {
            OUTERMOST.set(Some(Location::caller()));
        }
        Self { is_outermost, _of_this_thread: PhantomData }
    }
}

impl Drop for CallSite {
    #[inline]
    fn drop(&mut self) {
        if self.is_outermost {
            OUTERMOST.set(None);
        }
    }
}
