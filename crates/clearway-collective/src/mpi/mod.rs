//! Collectives among host devices of several processes, through MPI.
//!
//! MPI cannot cancel a collective, and a rank that comes late may still read and write what it was given. So it is
//! given only a staging buffer of the group's, which lives until MPI has let go of it. Data passes through that in
//! pieces that stay in the cache. Reductions are our own, so that they give the same bits as within a process.

mod comm;
mod library;

use std::ffi::{c_int, c_void};
use std::mem::ManuallyDrop;
use std::sync::{Arc, Mutex};

use clearway::{Buffer, Category, Device, Error, Stream};
use comm::{Comm, Request};
use mpi::ffi;

use crate::call::{Call, Half, Header, Pattern};
use crate::fault::{Fault, Roster, Watch};
use crate::nccl::UniqueId;
use crate::rank::Carrier;
use crate::{Reduction, lock};

const HEADER_TAG: c_int = 1;
const DATA_TAG: c_int = 2;

/// What one rank sends to each other in one step. It is a multiple of every element's size.
fn piece_bytes(ranks: usize) -> usize {
    ((512 << 10) / ranks.next_power_of_two()).max(32 << 10)
}

pub(crate) struct Mpi(Mutex<Channel>);

/// A communicator, and the only memory that it is given.
struct Channel {
    comm: Comm,
    /// Two halves, for what goes out and what comes in, each with a piece for every rank.
    staging: Arc<Buffer<u8>>,
    rank: usize,
    size: usize,
}

/// Begins a non-blocking call on a channel's staging buffer.
macro_rules! begin {
    ($channel:expr, $call:ident($($argument:expr),*)) => {
        // SAFETY: MPI is open, and the arguments name stretches of the staging buffer. Nothing else uses those until
        // the request has ended, and if it is given up the channel is abandoned.
        unsafe { Request::begin(stringify!($call), $channel.staging.clone(), |request| ffi::$call($($argument,)* $channel.comm.raw(), request)) }
    };
}

/// Replaces `id` with rank 0's.
pub(crate) fn share(id: &mut UniqueId, roster: &Roster, watch: Watch<'_>) -> Result<(), Fault> {
    let mut comm = Comm::world(roster, watch)?;
    let (_open, mut bytes) = (library::enter()?, ManuallyDrop::new(id.to_vec()));
    let (start, len) = (bytes.as_mut_ptr().cast(), bytes.len() as c_int);
    // SAFETY: MPI is open, and the bytes are freed only once the request has ended.
    let request = unsafe {
        Request::begin("MPI_Ibcast", Arc::new(()), |request| {
            ffi::MPI_Ibcast(start, len, ffi::RSMPI_UINT8_T, 0, comm.raw(), request)
        })
    };
    request.and_then(|request| request.wait(watch)).inspect_err(|_| comm.abandon())?;
    id.copy_from_slice(&ManuallyDrop::into_inner(bytes));
    Ok(())
}

impl Mpi {
    /// **Blocks** until every process of the job has joined.
    pub(crate) fn join(roster: &Roster, device: &Device, watch: Watch<'_>) -> Result<Self, Fault> {
        Self::new(Comm::world(roster, watch)?, roster, &device.new_stream()?)
    }

    /// `stream` is new, and has no work left.
    fn new(comm: Comm, roster: &Roster, stream: &Stream) -> Result<Self, Fault> {
        let (rank, size) = (roster.rank, roster.size());
        let staging = stream.in_category(Category::Collective).zeros(2 * size * piece_bytes(size))?;
        // From here on no stream uses it, so it is ours alone.
        stream.synchronize_timeout(roster.timeout)?;
        Ok(Self(Mutex::new(Channel { comm, staging: Arc::new(staging), rank, size })))
    }
}

impl Carrier for Mpi {
    fn carry_out(&self, call: &Call, input: &[u8], output: &mut [u8], watch: Watch<'_>) -> Result<(), Fault> {
        let (_open, mut channel) = (library::enter()?, lock(&self.0));
        comm::sweep();
        let partners = call.partners(channel.rank, channel.size);
        let outcome =
            channel.meet(call, &partners, watch).and_then(|()| channel.move_data(call, input, output, watch));
        outcome.inspect_err(|_| channel.comm.abandon())
    }

    /// Whoever waits here polls the station. Other ranks find out by their timeouts.
    fn abort(&self, _: &Error) {
        library::note_failure();
    }

    fn split(
        &self,
        color: i32,
        child: &Roster,
        stream: &Stream,
        watch: Watch<'_>,
    ) -> Result<Box<dyn Carrier>, Fault> {
        let comm = lock(&self.0).comm.split(color, child.rank as c_int, watch)?;
        Ok(Box::new(Self::new(comm, child, stream)?))
    }
}

impl Channel {
    /// The place `offset` bytes into the outgoing half.
    fn outgoing(&self, offset: usize) -> *mut c_void {
        std::ptr::with_exposed_provenance_mut(self.staging.address() as usize + offset)
    }

    /// The place `offset` bytes into the incoming half.
    fn incoming(&self, offset: usize) -> *mut c_void {
        self.outgoing(self.staging.len() / 2 + offset)
    }

    /// The outgoing and the incoming half, for a caller who has no request open.
    fn halves(&mut self) -> (&mut [u8], &mut [u8]) {
        let len = self.staging.len();
        // SAFETY: a host device's memory is the host's. No stream uses the buffer, and MPI does not just now.
        unsafe { std::slice::from_raw_parts_mut(self.outgoing(0).cast::<u8>(), len) }.split_at_mut(len / 2)
    }

    /// Swaps headers with each partner. One by one, they tell which rank is absent, as a collective would not.
    fn meet(&mut self, call: &Call, partners: &[usize], watch: Watch<'_>) -> Result<(), Fault> {
        const BYTES: usize = size_of::<Header>();
        for (place, &partner) in self.halves().0.chunks_exact_mut(BYTES).zip(partners) {
            place.copy_from_slice(bytemuck::bytes_of(&call.header(partner).0));
        }
        let (mut awaited, mut sends) = (Vec::new(), Vec::new());
        for (at, &partner) in partners.iter().enumerate() {
            let (theirs, ours, len, peer) =
                (self.incoming(at * BYTES), self.outgoing(at * BYTES), BYTES as c_int, partner as c_int);
            awaited.push((
                partner,
                theirs,
                begin!(self, MPI_Irecv(theirs, len, ffi::RSMPI_UINT8_T, peer, HEADER_TAG))?,
            ));
            sends.push(begin!(self, MPI_Isend(ours, len, ffi::RSMPI_UINT8_T, peer, HEADER_TAG))?);
        }
        let mut fits = Ok(());
        let met = watch.until(|| {
            for at in (0..awaited.len()).rev() {
                if awaited[at].2.has_ended()? {
                    let (partner, theirs, _) = awaited.swap_remove(at);
                    // SAFETY: MPI has written the header and let go of it. Its place is aligned.
                    let theirs = Header(unsafe { theirs.cast::<[u64; 4]>().read() });
                    fits = fits.clone().and(call.check(partner, theirs));
                }
            }
            // Our own headers must be out before we stop calling MPI, or the others would not learn of a mismatch.
            let are_out =
                sends.iter_mut().try_fold(true, |all, send| send.has_ended().map(|ended| all && ended))?;
            Ok(are_out && (awaited.is_empty() || fits.is_err()))
        });
        fits.and(met.map_err(|fault| fault.blaming(|| awaited.iter().map(|awaited| awaited.0).collect())))
    }

    fn move_data(
        &mut self,
        call: &Call,
        input: &[u8],
        output: &mut [u8],
        watch: Watch<'_>,
    ) -> Result<(), Fault> {
        let (bytes, piece, half) = (call.bytes(), piece_bytes(self.size), self.staging.len() / 2);
        let mut pieces = (0..bytes).step_by(piece).map(|start| (start, piece.min(bytes - start)));
        match call.pattern {
            Pattern::AllReduce(how) => {
                output.chunks_mut(half).try_for_each(|stretch| self.all_reduce(call, how, stretch, watch))
            }
            Pattern::ReduceScatter(how) => pieces.try_for_each(|(start, len)| {
                self.scatter(input, bytes, start, len, watch)?;
                // SAFETY: the piece lies within the output, and starts at an element.
                unsafe { self.reduce_incoming(call, how, len, output[start..].as_mut_ptr()) };
                Ok(())
            }),
            Pattern::AllToAll => pieces.try_for_each(|(start, len)| {
                self.scatter(input, bytes, start, len, watch)?;
                self.collect(output, bytes, start, len);
                Ok(())
            }),
            Pattern::AllGather => pieces.try_for_each(|(start, len)| {
                self.halves().0[..len].copy_from_slice(&input[start..][..len]);
                self.gather(len, watch)?;
                self.collect(output, bytes, start, len);
                Ok(())
            }),
            Pattern::Broadcast { root } => {
                output.chunks_mut(half).try_for_each(|stretch| self.broadcast(stretch, root, watch))
            }
            Pattern::Transfer { send, receive } => {
                let (mut outgoing, mut incoming) = (input.chunks(half), output.chunks_mut(half));
                loop {
                    match (send.zip(outgoing.next()), receive.zip(incoming.next())) {
                        (None, None) => return Ok(()),
                        (send, receive) => self.transfer(send, receive, watch)?,
                    }
                }
            }
        }
    }

    /// Sends each rank its `len` bytes of the outgoing half, and fills the incoming half likewise.
    fn all_to_all(&mut self, len: usize, watch: Watch<'_>) -> Result<(), Fault> {
        let (ours, theirs, len) = (self.outgoing(0), self.incoming(0), len as c_int);
        begin!(self, MPI_Ialltoall(ours, len, ffi::RSMPI_UINT8_T, theirs, len, ffi::RSMPI_UINT8_T))?
            .wait(watch)
    }

    /// Sends each rank the same `len` outgoing bytes, and fills the incoming half with theirs.
    fn gather(&mut self, len: usize, watch: Watch<'_>) -> Result<(), Fault> {
        let (ours, theirs, len) = (self.outgoing(0), self.incoming(0), len as c_int);
        begin!(self, MPI_Iallgather(ours, len, ffi::RSMPI_UINT8_T, theirs, len, ffi::RSMPI_UINT8_T))?
            .wait(watch)
    }

    /// Sends each rank one piece of its share of `input`.
    fn scatter(
        &mut self,
        input: &[u8],
        share: usize,
        start: usize,
        len: usize,
        watch: Watch<'_>,
    ) -> Result<(), Fault> {
        for (place, share) in self.halves().0.chunks_mut(len).zip(input.chunks(share)) {
            place.copy_from_slice(&share[start..][..len]);
        }
        self.all_to_all(len, watch)
    }

    /// Copies each rank's incoming piece into its share of `output`.
    fn collect(&mut self, output: &mut [u8], share: usize, start: usize, len: usize) {
        for (piece, share) in self.halves().1.chunks(len).zip(output.chunks_mut(share)) {
            share[start..][..len].copy_from_slice(piece);
        }
    }

    /// # Safety
    /// `output` is aligned and ours for `len` bytes, outside the incoming half, which has that many from each rank.
    unsafe fn reduce_incoming(&mut self, call: &Call, how: Reduction, len: usize, output: *mut u8) {
        let pieces: Vec<_> =
            (0..self.size).map(|rank| self.incoming(rank * len).cast_const().cast()).collect();
        // SAFETY: as the caller says. The pieces are whole elements, from an aligned start.
        unsafe { call.element.reduce(how, &pieces, &[output], len / call.element.bytes()) }
    }

    /// Each rank reduces one part of the stretch, and hands the result to all.
    fn all_reduce(
        &mut self,
        call: &Call,
        how: Reduction,
        stretch: &mut [u8],
        watch: Watch<'_>,
    ) -> Result<(), Fault> {
        let len = stretch.len().div_ceil(self.size).next_multiple_of(call.element.bytes());
        self.halves().0[..stretch.len()].copy_from_slice(stretch);
        self.all_to_all(len, watch)?;
        // SAFETY: the outgoing half is aligned, has room for a piece, and MPI has let go of it.
        unsafe { self.reduce_incoming(call, how, len, self.outgoing(0).cast()) };
        self.gather(len, watch)?;
        stretch.copy_from_slice(&self.halves().1[..stretch.len()]);
        Ok(())
    }

    fn broadcast(&mut self, stretch: &mut [u8], root: usize, watch: Watch<'_>) -> Result<(), Fault> {
        if root == self.rank {
            self.halves().0[..stretch.len()].copy_from_slice(stretch);
        }
        let (place, len) = (self.outgoing(0), stretch.len() as c_int);
        begin!(self, MPI_Ibcast(place, len, ffi::RSMPI_UINT8_T, root as c_int))?.wait(watch)?;
        if root != self.rank {
            stretch.copy_from_slice(&self.halves().0[..stretch.len()]);
        }
        Ok(())
    }

    fn transfer(
        &mut self,
        send: Option<(Half, &[u8])>,
        receive: Option<(Half, &mut [u8])>,
        watch: Watch<'_>,
    ) -> Result<(), Fault> {
        let (ours, theirs, mut requests) = (self.outgoing(0), self.incoming(0), Vec::new());
        if let Some((half, piece)) = send {
            self.halves().0[..piece.len()].copy_from_slice(piece);
            let (len, peer) = (piece.len() as c_int, half.peer as c_int);
            requests.push(begin!(self, MPI_Isend(ours, len, ffi::RSMPI_UINT8_T, peer, DATA_TAG))?);
        }
        if let Some((half, piece)) = &receive {
            let (len, peer) = (piece.len() as c_int, half.peer as c_int);
            requests.push(begin!(self, MPI_Irecv(theirs, len, ffi::RSMPI_UINT8_T, peer, DATA_TAG))?);
        }
        requests.into_iter().try_for_each(|request| request.wait(watch))?;
        receive.into_iter().for_each(|(_, piece)| piece.copy_from_slice(&self.halves().1[..piece.len()]));
        Ok(())
    }
}
