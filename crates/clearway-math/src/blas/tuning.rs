//! A product as an operation for the tuner: through BLAS or one of Lt's algorithms, plain or padded.

use std::hash::{Hash, Hasher};
use std::marker::PhantomData;

use clearway::tune::{Candidate, Mode, Operation};
use clearway::{Buffer, Device, Stream};

use super::lt::{Lt, Plan};
use super::shape::{Call, Matrix, Product};
use super::{Activation, Blas, BlasProvider, Element, Epilogue, Gemm, Share, host, padding};
use crate::{Error, Result};

/// Padding costs memory and changes the order of the sums, so it must be clearly faster.
const PADDING_MARGIN: f64 = 0.1;

/// All that the time of a product depends on, but for its element type.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
struct Shape {
    sizes: [usize; 4],
    matrices: [Matrix; 3],
    reads_c: bool,
    epilogue: (bool, Option<Activation>),
    provider: BlasProvider,
    shares: [Share; 2],
}

#[derive(Clone)]
struct Key<T>(Shape, Urgency, PhantomData<T>);

/// Whether listing the candidates may wait for the device to create a handle of Lt. It is no part of the key.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Urgency {
    Now,
    /// For a product that BLAS can do meanwhile.
    WhenIdle,
}

impl<T> PartialEq for Key<T> {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0
    }
}

impl<T> Eq for Key<T> {}

impl<T> Hash for Key<T> {
    /// The rest seldom differs between products of the same sizes.
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0
            .sizes
            .into_iter()
            .chain(self.0.matrices.map(|matrix| matrix.leading))
            .for_each(|word| word.hash(state));
    }
}

struct Method {
    padded: Option<Product>,
    /// `None` for BLAS.
    plan: Option<Plan>,
}

impl<T: Element> Key<T> {
    fn new(blas: &Blas, product: &Product, epilogue: &Epilogue<'_, T>, urgency: Urgency) -> Self {
        let Product { m, n, k, batch, a, b, c, beta, .. } = *product;
        let shape = Shape {
            sizes: [m, n, k, batch],
            matrices: [a, b, c],
            reads_c: beta != 0.0,
            epilogue: (epilogue.bias.is_some(), epilogue.activation),
            provider: blas.provider,
            shares: blas.shares(),
        };
        Self(shape, urgency, PhantomData)
    }

    fn product(&self) -> Product {
        let Shape { sizes: [m, n, k, batch], matrices: [a, b, c], reads_c, .. } = self.0;
        Product { m, n, k, batch, a, b, c, alpha: 1.0, beta: if reads_c { 0.5 } else { 0.0 } }
    }

    fn is_plain(&self) -> bool {
        self.0.epilogue == (false, None)
    }

    /// The device's Lt, unless it is missing or broken and the product can do without.
    fn lt<'a>(&self, blas: &'a Blas, stream: &Stream) -> Result<Option<&'a Lt>> {
        let Some(vendor) = blas.state.vendor else { return Ok(None) };
        if self.1 == Urgency::WhenIdle
            && blas.lt(vendor).is_ok_and(|lt| !lt.has_handle_for(stream))
            && !clearway::tune::is_idle(stream.device())?
        {
            return Err(Error::Unsupported("Lt has no free handle, and the device is busy".to_owned()));
        }
        let found = blas.lt(vendor).and_then(|lt| {
            if blas.state.lt_version.get().is_none() {
                let _ = blas.state.lt_version.set(lt.version(stream)?);
            }
            Ok(lt)
        });
        match found {
            Err(Error::Unsupported(_) | Error::Library(_)) if self.is_plain() => Ok(None),
            found => found.map(Some),
        }
    }

    fn queue(&self, blas: &Blas, stream: &Stream, call: &mut Call<'_, T>, method: &Method) -> Result<()> {
        let [for_blas, for_lt] = self.0.shares;
        let multiply = |call: &mut Call<'_, T>| match (blas.state.vendor, method.plan) {
            (None, _) => host::queue(stream, call, for_blas),
            (Some(vendor), None) => blas.classic(vendor)?.queue(stream, call, for_blas),
            (Some(vendor), plan) => blas.lt(vendor)?.queue(stream, call, for_lt, plan),
        };
        match method.padded {
            Some(padded) => blas.queue_padded(stream, call, padded, multiply),
            None => multiply(call),
        }
    }
}

impl<T: Element> Operation for Key<T> {
    const NAME: &str = "matmul";
    type Algorithm = Method;
    type Scratch = [Buffer<T>; 4];
    type Error = Error;

    fn describe(&self) -> String {
        let Shape { sizes: [m, n, k, batch], matrices, reads_c, epilogue, provider, shares } = self.0;
        let [a, b, c] = matrices.map(|Matrix { leading, stride, transposed, .. }| {
            let stride = if batch > 1 { format!("/{stride}") } else { String::new() };
            format!("{}{leading}{stride}", if transposed { "t" } else { "n" })
        });
        let extras = [
            (batch > 1).then(|| format!(" batch={batch}")),
            reads_c.then(|| " beta".to_owned()),
            epilogue.0.then(|| " bias".to_owned()),
            epilogue.1.map(|activation| format!(" {activation:?}")),
        ];
        let (extras, [blas, lt]) =
            (extras.into_iter().flatten().collect::<String>(), shares.map(|share| share.bytes));
        format!(
            "{:?} m={m} n={n} k={k} a={a} b={b} c={c}{extras} {provider:?} workspace={blas},{lt}",
            T::KIND
        )
        .to_lowercase()
    }

    fn library(&self, device: &Device) -> Result<String> {
        Ok(Blas::new(device).state.lt_version.get().cloned().unwrap_or_else(host::version))
    }

    fn candidates(&self, stream: &Stream) -> Result<Vec<Candidate<Method>>> {
        let (blas, plain) = (Blas::new(stream.device()), self.product());
        let (lt, is_host) = (self.lt(&blas, stream)?, blas.state.vendor.is_none());
        let padded = padding::padded::<T>(&plain).filter(|_| is_host || lt.is_some_and(Lt::can_copy::<T>));
        let mut candidates = Vec::new();
        for padded in std::iter::once(None).chain(padded.map(Some)) {
            let product = padded.as_ref().unwrap_or(&plain);
            let plans =
                lt.map(|lt| lt.plans::<T>(stream, product, self.0.epilogue, self.0.shares[1])).transpose()?;
            let mut ways: Vec<_> = plans
                .into_iter()
                .flatten()
                .enumerate()
                .map(|(rank, plan)| (format!("lt-{rank}"), Some(plan)))
                .collect();
            if is_host || self.is_plain() {
                let at = if self.0.provider == BlasProvider::Lt { ways.len() } else { 0 };
                ways.insert(at, ("blas".to_owned(), None));
            }
            // The stream's workspace is there whichever wins, so only the padded copies count.
            candidates.extend(ways.into_iter().map(|(name, plan)| {
                match &padded {
                    None => Candidate::new(name, Method { padded, plan }).one_kernel(is_host),
                    Some(product) => Candidate::new(format!("padded-{name}"), Method { padded, plan })
                        .workspace(padding::bytes::<T>(&plain, product))
                        .margin(PADDING_MARGIN)
                        .one_kernel(is_host),
                }
            }));
        }
        Ok(candidates)
    }

    fn scratch(&self, stream: &Stream) -> Result<Self::Scratch> {
        let Product { n, batch, a, b, c, .. } = self.product();
        let filled = |len: u128| -> Result<_> {
            // SAFETY: it is filled at once. These bytes are an ordinary number in each element type.
            let mut buffer = unsafe { stream.uninit(len.try_into().unwrap_or(usize::MAX)) }?;
            stream.fill_bytes(&mut buffer, 0x3c)?;
            Ok(buffer)
        };
        Ok([filled(a.needs(batch))?, filled(b.needs(batch))?, filled(c.needs(batch))?, filled(n as u128)?])
    }

    fn trial(&self, stream: &Stream, method: &Method, [a, b, c, bias]: &mut Self::Scratch) -> Result<()> {
        let epilogue = Epilogue { bias: self.0.epilogue.0.then_some(&*bias), activation: self.0.epilogue.1 };
        self.queue(
            &Blas::new(stream.device()),
            stream,
            &mut Call { product: self.product(), a, b, c, epilogue },
            method,
        )
    }
}

impl Blas {
    /// A product as the [tuner](clearway::tune) knows it, to tune it ahead of time, see the choice, or
    /// impose one. Only whether the epilogue has a bias matters, and not which.
    pub fn operation<T: Element>(
        &self,
        gemm: &Gemm,
        epilogue: Epilogue<'_, T>,
    ) -> Result<impl Operation<Error = Error> + use<T>> {
        let product = gemm.check([usize::MAX; 3])?;
        if [product.m, product.n, product.k, product.batch].contains(&0) {
            return Err(Error::InvalidArgument(
                "a product with a size of 0 has nothing to tune: leave it out".to_owned(),
            ));
        }
        Ok(Key::new(self, &product, &epilogue, Urgency::Now))
    }

    pub(super) fn queue_tuned<T: Element>(&self, stream: &Stream, call: &mut Call<'_, T>) -> Result<()> {
        if self.device.tuning_mode() == Mode::Off {
            return self.queue(stream, call);
        }
        let needs_lt = !call.epilogue.is_empty() || self.provider == BlasProvider::Lt;
        let urgency = if needs_lt { Urgency::Now } else { Urgency::WhenIdle };
        let key = Key::new(self, &call.product, &call.epilogue, urgency);
        match stream.tune(&key).and_then(|choice| key.queue(self, stream, call, choice.algorithm())) {
            // C is as it was. The plain product needs no copies, and has the better errors.
            Err(
                Error::Unsupported(_)
                | Error::Runtime(clearway::Error::OutOfMemory(_) | clearway::Error::Unsupported(_)),
            ) => self.queue(stream, call),
            outcome => outcome,
        }
    }
}
