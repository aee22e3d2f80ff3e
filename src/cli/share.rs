//! The commands that connect a repository to other people's: remotes and git hooks.

use std::io::BufRead;

use clap::Subcommand;

use super::Output;
use super::args::Record;
use crate::repo::{Overwrite, Repo};
use crate::report::{Checkouts, Hooks, Several};
use crate::{Result, workflow};

#[derive(Subcommand)]
pub enum Share {
    /// List, add or remove the places where weights are shared
    #[command(after_help = "Example:\n  scruple remote add origin s3://models/chat")]
    Remote {
        #[command(subcommand)]
        change: Option<RemoteChange>,
    },
    /// Send a remote the committed weights of this branch that it lacks. Run it before `git push`, or install the hooks
    #[command(after_help = "Example:\n  scruple push")]
    Push {
        /// [default: origin, or the only one]
        #[arg(long, value_name = "NAME")]
        remote: Option<String>,
        /// Those of every branch
        #[arg(long)]
        all: bool,
        /// Check the whole remote first, and replace what is damaged
        #[arg(long)]
        repair: bool,
    },
    /// Fetch weights into the store. `checkout` and other commands also fetch what they lack
    #[command(after_help = "Example:\n  scruple pull builds/chat.gguf")]
    Pull {
        /// [default: the current version of every path]
        #[arg(value_name = "REF")]
        references: Vec<String>,
        /// [default: origin, or the only one]
        #[arg(long, value_name = "NAME")]
        remote: Option<String>,
        /// Check the whole store first, and replace what is damaged
        #[arg(long)]
        repair: bool,
    },
    /// Install git hooks that guard records, gate pushes and send weights
    #[command(subcommand, after_help = "Example:\n  scruple hooks install")]
    Hooks(HookCommand),
}

#[derive(Subcommand)]
pub enum RemoteChange {
    /// Add a folder or an S3 bucket. Its address is committed; keys and endpoints never are
    #[command(after_help = "Example:\n  scruple remote add origin /mnt/shared/models")]
    Add {
        name: String,
        /// A folder, or s3://BUCKET[/PREFIX]
        url: String,
        #[command(flatten)]
        record: Record,
    },
    /// Stop using a remote. Nothing in it is deleted
    #[command(after_help = "Example:\n  scruple remote remove origin")]
    Remove {
        name: String,
        #[command(flatten)]
        record: Record,
    },
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Hook {
    PreCommit,
    PrePush,
    PostCheckout,
}

#[derive(Subcommand)]
pub enum HookCommand {
    /// Install the three hooks. Any that are there keep working
    #[command(after_help = "Example:\n  scruple hooks install")]
    Install,
    /// Do one hook's work, as its script does
    #[command(after_help = "Example:\n  scruple hooks run pre-commit")]
    Run {
        hook: Hook,
        /// For pre-push, git's remote; for post-checkout, 1 if the branch changed
        argument: Option<String>,
    },
}

/// git lists what is pushed as `LOCAL_REF LOCAL_ID REMOTE_REF REMOTE_ID`.
fn pre_push(repo: &mut Repo, git_remote: &str) -> Result<Output> {
    let (mut gates, mut heads) = (Vec::new(), Vec::new());
    for line in std::io::stdin().lock().lines().map_while(std::result::Result::ok) {
        let [_, local, target, theirs] = line.split(' ').collect::<Vec<_>>()[..] else { continue };
        let Some(head) = repo.commit_id(local)? else { continue };
        let base = repo.commit_id(theirs)?.map_or_else(|| repo.main_line_of(git_remote), |known| Ok(Some(known)))?;
        if let Some(base) = base.filter(|_| target.starts_with("refs/heads/")) {
            gates.push(workflow::gate(repo, &base[..12], &head, None)?);
        }
        heads.push(head);
    }
    if !gates.iter().any(|gate| gate.blocked) && !heads.is_empty() {
        let remotes = repo.remotes()?.remotes;
        if remotes.is_empty() {
            repo.progress.note("git sends records alone; `scruple remote add` gives the weights a place too");
        } else {
            let remote = repo.remote(remotes.contains_key(git_remote).then_some(git_remote))?;
            repo.push(&remote, &heads, false)?;
        }
    }
    gates.retain(|gate| gate.blocked || !gate.changes.is_empty());
    Output::of(&Several(gates))
}

impl Share {
    pub fn run(self, repo: &mut Repo) -> Result<Output> {
        let nothing = || Output::of(&Several::<Hooks>(Vec::new()));
        match self {
            Self::Remote { change: None } => Output::of(&repo.remotes()?),
            Self::Remote { change: Some(RemoteChange::Add { name, url, record }) } => {
                let remotes = repo.set_remote(
                    &name,
                    Some(&url),
                    &record.recording().with_message(format!("Add the remote {name}")),
                )?;
                repo.progress
                    .note("`scruple push` sends the weights; after `scruple hooks install`, `git push` does too");
                Output::of(&remotes)
            }
            Self::Remote { change: Some(RemoteChange::Remove { name, record }) } => Output::of(&repo.set_remote(
                &name,
                None,
                &record.recording().with_message(format!("Remove the remote {name}")),
            )?),
            Self::Push { remote, all, repair } => {
                let revisions = [vec!["HEAD".into()], if all { repo.branches()? } else { Vec::new() }].concat();
                Output::of(&repo.push(&repo.remote(remote.as_deref())?, &revisions, repair)?)
            }
            Self::Pull { references, remote, repair } => {
                Output::of(&repo.pull(&repo.remote(remote.as_deref())?, &references, repair)?)
            }
            Self::Hooks(HookCommand::Install) => Output::of(&Hooks { hooks: repo.install_hooks()? }),
            Self::Hooks(HookCommand::Run { hook: Hook::PreCommit, .. }) => {
                repo.require_sound_index().and_then(|()| nothing())
            }
            Self::Hooks(HookCommand::Run { hook: Hook::PrePush, argument }) => {
                pre_push(repo, argument.as_deref().unwrap_or("origin"))
            }
            Self::Hooks(HookCommand::Run { hook: Hook::PostCheckout, argument })
                if argument.as_deref() == Some("0") =>
            {
                nothing()
            }
            Self::Hooks(HookCommand::Run { hook: Hook::PostCheckout, .. }) => {
                let (artifacts, absent) = repo.checkout_all(Overwrite::OnlySaved)?;
                if absent.is_empty() && artifacts.iter().all(|one| !one.changed) {
                    nothing()
                } else {
                    Output::of(&Checkouts { artifacts, absent })
                }
            }
        }
    }
}
