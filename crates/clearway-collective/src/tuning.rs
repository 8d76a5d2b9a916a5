//! One tuning choice for a whole group.
//!
//! Whether a rank meets a key depends on its data and its caches, so meeting one must not communicate. Choices
//! change only in [`Group::agree`], which takes no key, and so is the same call on every rank.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use clearway::tune::{self, Candidate, Choice, Mode, Operation};
use clearway::{CollectiveError, CollectiveErrorKind, Device, Error, Result, Stream};
use serde::{Deserialize, Serialize};

use crate::{Group, lock};

/// An operation's name, and its key as text.
type Key = (String, String);

#[derive(Default)]
pub(crate) struct Choices {
    agreed: BTreeMap<Key, String>,
    /// The keys that this rank has met, and the group has not decided.
    open: BTreeMap<Key, Open>,
}

#[derive(Clone)]
struct Open {
    operation: Arc<dyn AnyOperation>,
    candidates: Vec<String>,
    vote: Option<String>,
}

/// What a rank tells the others, as JSON.
#[derive(Serialize, Deserialize)]
#[serde(tag = "version")]
enum Ballot {
    #[serde(rename = "1")]
    First { votes: Vec<Vote> },
}

#[derive(Serialize, Deserialize)]
struct Vote {
    key: Key,
    candidates: Vec<String>,
    fastest: Option<String>,
}

/// The same operation under a key of its own, so that its search goes on while the group's choice is imposed on
/// the real one. The tuning file cannot tell them apart.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Trial<O>(O);

impl<O: Operation> Operation for Trial<O> {
    const NAME: &str = O::NAME;
    type Algorithm = O::Algorithm;
    type Scratch = O::Scratch;
    type Error = O::Error;

    fn describe(&self) -> String {
        self.0.describe()
    }

    fn library(&self, device: &Device) -> Result<String, O::Error> {
        self.0.library(device)
    }

    fn candidates(&self, stream: &Stream) -> Result<Vec<Candidate<O::Algorithm>>, O::Error> {
        self.0.candidates(stream)
    }

    fn scratch(&self, stream: &Stream) -> Result<O::Scratch, O::Error> {
        self.0.scratch(stream)
    }

    fn trial(
        &self,
        stream: &Stream,
        algorithm: &O::Algorithm,
        scratch: &mut O::Scratch,
    ) -> Result<(), O::Error> {
        self.0.trial(stream, algorithm, scratch)
    }
}

trait AnyOperation: Send + Sync {
    /// This rank's own final choice, if it can reach one now.
    fn search(&self, stream: &Stream) -> Option<String>;
    fn impose(&self, stream: &Stream, name: &str) -> Result<()>;
}

impl<O: Operation> AnyOperation for Trial<O> {
    fn search(&self, stream: &Stream) -> Option<String> {
        stream
            .tune(self)
            .ok()
            .filter(|choice| !choice.is_provisional())
            .map(|choice| choice.name().to_owned())
    }

    fn impose(&self, stream: &Stream, name: &str) -> Result<()> {
        tune::impose(stream, &self.0, name)
            .map(drop)
            .map_err(|error| Error::InvalidArgument(error.to_string()))
    }
}

/// The candidate with the most votes among those that every voter has. A tie goes by the first voter's order.
/// It is `Ok(None)` while no search has ended, and an error if they have no candidate in common.
fn decide<'a>(votes: &[&'a Vote]) -> Result<Option<&'a String>, ()> {
    let common =
        votes[0].candidates.iter().filter(|&name| votes.iter().all(|vote| vote.candidates.contains(name)));
    let support = |name: &String| votes.iter().filter(|vote| vote.fastest.as_ref() == Some(name)).count();
    let winner = common.min_by_key(|name| Reverse(support(name))).ok_or(())?;
    Ok(votes.iter().any(|vote| vote.fastest.is_some()).then_some(winner))
}

impl Group {
    /// The group's way to do `operation`. It talks to no other rank, so any ranks may call it, at any time.
    ///
    /// Until the group has [agreed](Self::agree) on the key, this is its first candidate, while the rank searches
    /// for its own vote, and **blocks** as [`Stream::tune`] does. Either way, the choice is
    /// [imposed](tune::impose) on the device, so a library that tunes this key by itself uses it too.
    pub fn tune<O: Operation>(
        &self,
        stream: &Stream,
        operation: &O,
    ) -> Result<Choice<O::Algorithm>, O::Error> {
        if stream.device() != self.device() {
            self.0.check_stream("tune", stream)?;
        }
        let key = (O::NAME.to_owned(), operation.describe());
        if let Some(name) = lock(&self.0.choices).agreed.get(&key) {
            return tune::impose(stream, operation, name);
        }
        let trial = Trial(operation.clone());
        let (own, candidates) = (stream.tune(&trial)?, tune::candidates(stream, &trial)?);
        // With tuning off, the choice depends on nothing that differs between ranks. Any other may.
        let fallback =
            if self.device().tuning_mode() == Mode::Off { own.name() } else { &candidates[0] }.to_owned();

        let Choices { agreed, open } = &mut *lock(&self.0.choices);
        let name = agreed.get(&key).unwrap_or_else(|| {
            let vote = (!own.is_provisional()).then(|| own.name().to_owned());
            open.insert(key.clone(), Open { operation: Arc::new(trial), candidates, vote });
            &fallback
        });
        tune::impose(stream, operation, name)
    }

    /// Settles the keys that any rank has [met](Self::tune), by a vote among those that have timed them. The result
    /// holds for the other ranks too, should they meet the key later. Call it at the end of a step.
    ///
    /// It is a collective: every rank calls it, whatever it has tuned, and it **blocks** until they have, for at
    /// most the timeout. Searches that were put off then go on, for about a quarter of the timeout at most.
    #[track_caller]
    pub fn agree(&self, stream: &Stream) -> Result<()> {
        self.0.check_stream("agree", stream)?;
        let mut open = lock(&self.0.choices).open.clone();
        if self.0.gather(stream, "agree", &[open.len() as u64])?.iter().all(|&keys| keys == 0) {
            return Ok(());
        }
        let start = Instant::now();
        for key in open.values_mut().filter(|key| key.vote.is_none() && start.elapsed() < self.timeout() / 4)
        {
            key.vote = key.operation.search(stream);
        }
        let vote = |(key, open): (Key, Open)| Vote { key, candidates: open.candidates, fastest: open.vote };
        let ballots =
            self.exchange_ballots(stream, &Ballot::First { votes: open.into_iter().map(vote).collect() })?;

        let mut by_key = BTreeMap::<&Key, Vec<&Vote>>::new();
        for vote in ballots.iter().flat_map(|Ballot::First { votes }| votes) {
            by_key.entry(&vote.key).or_default().push(vote);
        }
        // An error must not cut this short, or the ranks would know of different choices.
        let (Choices { agreed, open }, mut outcome) = (&mut *lock(&self.0.choices), Ok(()));
        for (key, votes) in by_key {
            let settled = match decide(&votes) {
                Ok(None) => Ok(()),
                Ok(Some(name)) => {
                    agreed.insert(key.clone(), name.clone());
                    open.remove(key).map_or(Ok(()), |open| open.operation.impose(stream, name))
                }
                Err(()) => {
                    open.remove(key);
                    Err(self.disagreement(format!(
                        "the ranks have no candidate in common for {} ({})",
                        key.0, key.1
                    )))
                }
            };
            outcome = outcome.and(settled);
        }
        outcome
    }

    #[track_caller]
    fn exchange_ballots(&self, stream: &Stream, ours: &Ballot) -> Result<Vec<Ballot>> {
        let mut text = serde_json::to_vec(ours).unwrap_or_default();
        let longest =
            self.0.gather(stream, "agree", &[text.len() as u64])?.into_iter().fold(1, u64::max) as usize;
        text.resize(longest, b' ');
        let all = self.0.gather(stream, "agree", &text)?;
        let ballots: Result<_, _> = all.chunks(longest).map(serde_json::from_slice).collect();
        ballots.map_err(|error| self.disagreement(format!("a rank's votes cannot be read ({error})")))
    }

    fn disagreement(&self, problem: String) -> Error {
        let message = format!("{problem}. Give all ranks the same libraries and tuning settings");
        CollectiveError::new(CollectiveErrorKind::Mismatch, self.name(), "agree", message).into()
    }
}
