//! What a worker is given, and the Allocation that is made for it.

use std::collections::BTreeMap;

use super::Post;
use crate::api::{
    Allocation, AllocationSpec, Assignment, Borrowed, ConditionType, HostMount, JobType, Key, Kind, Limit, Mount, Name,
    Network, Reason, Ref, Repository, RepositoryAccess, SecretKey, Span, Task, Volume, VolumeUse, WORKER_MOUNT,
    WORKER_TASK, Wait, Work, fitted, folder_of_url,
};
use crate::reconcile::cause::waiting_on;
use crate::reconcile::draft::Draft;
use crate::reconcile::volume::claim_of;
use crate::reconcile::{Topic, allocation, job, needs};
use crate::view::global;

pub struct Order<'a> {
    pub assignment: Assignment,
    pub disk: Option<Disk<'a>>,
    pub repository: Option<&'a Repository>,
}

/// How a worker gets at a volume.
#[derive(Clone, Copy)]
pub enum Disk<'a> {
    /// It is granted the volume, as a job would be.
    Claimed(&'a Volume),
    /// It uses the mount of this allocation.
    Borrowed(&'a Volume, &'a Allocation),
}

/// How to get at a volume without taking it from those who use it.
pub fn disk_in_use<'a>(draft: &mut Draft<'a>, volume: &'a Volume) -> Result<Disk<'a>, Wait> {
    draft.watch(Topic::Record(volume.reference()));
    let users = draft.view.allocations_using_volume(&volume.key()).iter().filter(|user| user.is_wanted());
    let holders = users.clone().filter(|user| claim_of(draft.view, user, volume.name()).is_some());
    let rank = |holder: &&std::sync::Arc<Allocation>| {
        let only_reads = holder.spec.volume(volume.name()).is_some_and(|used| used.read_only);
        (!draft.view.node(&holder.spec.node).is_some_and(|node| node.is_ready()), holder.is_worker(), only_reads)
    };
    match (holders.min_by_key(rank), users.clone().find(|user| !user.is_worker())) {
        (Some(holder), _) => Ok(Disk::Borrowed(volume, holder)),
        (None, Some(next)) => Err(waiting_on(draft, next, Reason::VolumeInUse, "is about to get the volume")),
        (None, None) => Ok(Disk::Claimed(volume)),
    }
}

/// The Repository, and what a worker needs to open it.
pub fn use_repository<'a>(draft: &mut Draft<'a>, name: &Name) -> Result<(&'a Repository, RepositoryAccess), Wait> {
    let record = Ref::new(Kind::Repository, &global(name));
    draft.watch(Topic::Record(record.clone()));
    let missing = || Wait::new(Reason::RepositoryNotReady, format!("{record} does not exist")).on(record.clone());
    let repository = draft.view.repositories.get(&global(name)).ok_or_else(missing)?;
    draft.watch(Topic::Record(Ref::new(Kind::Secret, &repository.secret())));
    let secrets = needs::secret(draft, &repository.secret())?.spec.data.keys().cloned().collect();
    let url = repository.spec.url.clone();
    Ok((repository, RepositoryAccess { name: name.clone(), uid: repository.uid(), url, secrets }))
}

/// The worker, placed on a node that is not among `unfit`.
pub fn make(draft: &mut Draft, post: &Post, order: &Order, unfit: &[Name]) -> Result<Allocation, Wait> {
    let task = task(order);
    let (volumes, borrowed, only_on) = match order.disk {
        Some(Disk::Claimed(volume)) => (vec![use_of(volume)], None, None),
        Some(Disk::Borrowed(volume, holder)) => {
            let borrowed =
                Borrowed { volume: volume.name().clone(), plugin: volume.spec.plugin.clone(), from: holder.id() };
            (Vec::new(), Some(borrowed), Some(&holder.spec.node))
        }
        None => (Vec::new(), None, None),
    };
    let work = Work {
        assignment: order.assignment.clone(),
        path: task.mounts.first().map(|mount| mount.path.clone()),
        mode: order
            .disk
            .map(|(Disk::Claimed(volume) | Disk::Borrowed(volume, _))| volume.spec.mode)
            .unwrap_or_default(),
        borrowed,
    };
    let owner = post.owners.first().map(|owner| (owner.kind.singular(), owner.name.as_str())).unwrap_or_default();
    let spec = AllocationSpec {
        // No Job can have this name.
        job: format!("{}_{}", owner.0, owner.1).into(),
        r#type: JobType::Batch,
        version: post.inputs.clone(),
        tasks: vec![task].into(),
        volumes,
        work: Some(work.into()),
        ..AllocationSpec::default()
    };
    let mut worker = draft.make(&Key::new(post.namespace.clone(), ""), spec);
    worker.spec.node = job::node_for_worker(draft, &worker, only_on, unfit)?;
    let suffix: String = worker.uid().to_string().chars().take(5).collect();
    worker.metadata.name = fitted(owner.1, &format!("{}-{suffix}", post.role));
    worker.metadata.owner_references = post.owners.clone().into();
    worker.status.observed_generation = 1;
    let wait = allocation::initial_wait(draft, &worker);
    worker.status.conditions.set(ConditionType::Ready, Err(wait), draft.now);
    Ok(worker)
}

fn use_of(volume: &Volume) -> VolumeUse {
    VolumeUse {
        name: volume.name().clone(),
        plugin: volume.spec.plugin.clone(),
        template: None,
        read_only: volume.spec.access_mode.access().writers == Limit::None,
        ephemeral: false,
    }
}

fn task(order: &Order) -> Task {
    let image = order.repository.and_then(|repository| repository.spec.image.clone());
    let path = if image.is_some() { format!("/{WORKER_MOUNT}") } else { WORKER_MOUNT.to_owned() };
    let mount = |(Disk::Claimed(volume) | Disk::Borrowed(volume, _)): Disk| Mount {
        volume: Some(volume.name().clone()),
        path: path.clone(),
        ..Mount::default()
    };
    let mut secret_env = BTreeMap::new();
    let mut host_mounts = Vec::new();
    if let Some((repository, access)) = order.repository.zip(order.assignment.repository()) {
        let secret = Name::from(repository.secret().to_string());
        secret_env.extend(
            access.secrets.iter().map(|key| (key.clone(), SecretKey { secret: secret.clone(), key: key.clone() })),
        );
        let folder = folder_of_url(&access.url).filter(|_| image.is_some());
        host_mounts.extend(folder.map(|folder| HostMount { source: folder.into(), ..HostMount::default() }));
    }
    Task {
        name: Name::new_static(WORKER_TASK),
        command: vec!["berth".into(), "worker".into()],
        // A job waits for the workers that borrow its mount.
        stop_timeout: Some(Span::seconds(2)),
        mounts: order.disk.map(mount).into_iter().collect(),
        network: image.is_some().then_some(Network::Host),
        image,
        secret_env,
        host_mounts,
        ..Task::default()
    }
}
