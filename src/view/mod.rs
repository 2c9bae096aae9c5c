//! An indexed snapshot of the records at one revision.
//!
//! It uses `api`, and stays away from I/O, locks and decisions. Tables and indexes change in the same step, and every
//! iteration is in key order, so what is decided from a view depends on its records alone.

mod index;
mod key_set;
mod roster;
mod sharing;
mod table;

use std::collections::BTreeSet;
use std::sync::Arc;

use foldhash::HashMap;
use index::Index;
use roster::{Members, Roster};
pub use sharing::share;
pub use table::Table;

use crate::api::{
    Allocation, AllocationSpec, Attachment, AttachmentSpec, Backup, BackupSpec, Change, CreateOn, DiskId, Epoch,
    EpochSpec, Event, EventSpec, FencePolicy, FencePolicySpec, JOB_LABEL, Job, JobSpec, JobType, JobVersion,
    JobVersionSpec, Key, Kind, Name, Node, NodeSpec, Object, Plugin, PluginSpec, RETAINED_LABEL, Record, Ref,
    Repository, RepositorySpec, Revision, SecretSpec, Snapshot, SnapshotId, SnapshotSpec, Spec, Task, Timestamp,
    TokenSpec, Topology, Transfer, TransferSpec, Uid, Volume, VolumeSpec, VolumeTemplate, plugin_of, reaches,
};

macro_rules! view {
    ($($table:ident: $kind:ident($spec:ty) { $($index:ident: $keys:expr,)* } $(rosters { $($roster:ident: $group:expr,)+ })?;)+) => {
        #[derive(Default)]
        pub struct View {
            revision: Revision,
            $(pub $table: Table<$spec>,)+
            $($($index: Index<$spec>,)*)+
            $($($($roster: Roster,)+)?)+
            /// The records of each owner, by the owner's uid. Allocations and JobVersions are left out, since the
            /// indexes by job already find them.
            dependents: HashMap<Uid, BTreeSet<Ref>>,
            events_by_age: BTreeSet<(Revision, Key)>,
        }

        impl View {
            pub fn object(&self, target: &Ref) -> Option<Object> {
                match target.kind { $(Kind::$kind => self.$table.get(&target.key()).cloned().map(Object::$kind)),+ }
            }

            pub fn count(&self, kind: Kind) -> usize {
                match kind { $(Kind::$kind => self.$table.len()),+ }
            }

            /// The records of a kind, in one namespace or all, whose keys come after `after`.
            pub fn list<'a>(
                &'a self,
                kind: Kind,
                namespace: Option<&str>,
                after: Option<&Key>,
            ) -> Box<dyn Iterator<Item = Object> + 'a> {
                match kind { $(Kind::$kind => Box::new(self.$table.range(namespace, after).cloned().map(Object::$kind))),+ }
            }

            $($(
                pub fn $index(&self, key: &Key) -> &[Arc<$kind>] {
                    self.$index.get(key, $keys)
                }
            )*)+

            $($($(
                pub fn $roster(&self, key: &Key) -> Members<'_, $spec> {
                    self.$roster.get(key, &self.$table)
                }
            )+)?)+

            fn replace(&mut self, target: &Ref, new: Option<&Object>) -> Option<Object> {
                match target.kind {$(
                    Kind::$kind => {
                        let new = new.and_then(<$spec>::find_in);
                        let old = self.$table.replace(target.key(), new.cloned());
                        $(self.$index.replace(old.as_ref(), new, $keys);)*
                        $($(self.$roster.replace(old.as_ref(), new, $group);)+)?
                        old.map(Object::$kind)
                    }
                )+}
            }
        }
    };
}

// Each index and roster is a method of the same name. Nodes and plugins are looked up by `Key::global`.
view! {
    jobs: Job(JobSpec) {
        jobs_running_plugin: |job| plugin_of(&job.spec.tasks).map(|plugin| global(&plugin.name)),
        jobs_naming_secret: |job| secrets_named(&job.key(), &job.spec.tasks, &job.spec.volume_templates),
        system_jobs_by: |job| (job.spec.r#type == JobType::System).then(Key::default),
    };
    job_versions: JobVersion(JobVersionSpec) {
        versions_naming_secret: |version| secrets_named(&version.key(), &version.spec.tasks, &version.spec.volume_templates),
        versions_of_job: |version| Some(version.key().sibling(&version.spec.job)),
    };
    allocations: Allocation(AllocationSpec) {
        allocations_of_job: |allocation| Some(allocation.key().sibling(&allocation.spec.job)),
        allocations_on_node: |allocation| Some(global(&allocation.spec.node)),
        allocations_using_volume: |allocation| siblings(allocation, allocation.spec.volumes.iter().map(|used| &used.name)),
        allocations_using_secret: secrets_of,
        workers_of: owners_of_worker,
        workers_in_repository: |allocation| Some(global(&allocation.assignment()?.repository()?.name)),
        instances_of_plugin: |allocation| allocation.spec.plugin().map(|plugin| global(&plugin.name)),
        instances_with_storage_node: storage_node_key,
        controllers_of_plugin: |allocation| {
            allocation.spec.plugin().filter(|plugin| plugin.r#type.serves_controller()).map(|plugin| global(&plugin.name))
        },
    };
    plugins: Plugin(PluginSpec) {};
    volumes: Volume(VolumeSpec) {
        volumes_with_disk: |volume| volume.disk().map(|disk| disk_key(&volume.spec.plugin, disk)),
        volumes_using_secret: |volume| volume.secret(),
        volumes_using_node_secret: |volume| volume.node_secret(),
        volumes_in_place: |volume| place_keys(&volume.spec.plugin, &volume.status.topology),
        volumes_being_deleted_in: |volume| volume.is_deleting().then(|| global(&volume.metadata.namespace)),
        volumes_of_job: |volume| volume.metadata.labels.get(JOB_LABEL).map(|job| volume.key().sibling(job)),
        volumes_to_restore: |volume| Some(volume.key().sibling(volume.awaited_source()?.snapshot.as_ref()?)),
        volumes_to_clone: |volume| Some(volume.key().sibling(volume.awaited_source()?.volume.as_ref()?)),
        volumes_being_restored: |volume| Some(snapshot_key(&volume.spec.plugin, volume.status.creation.as_ref()?.from_snapshot.as_ref()?)),
        volumes_being_cloned: |volume| Some(disk_key(&volume.spec.plugin, volume.status.creation.as_ref()?.from_disk.as_ref()?)),
    } rosters {
        volumes_of_plugin: |volume| Some(global(&volume.spec.plugin)),
        volumes_owing_deletion: |volume| volume.owes_deletion().then(|| global(&volume.spec.plugin)),
        volumes_awaiting_first_use: |volume| awaits_first_use(volume).then(|| global(&volume.spec.plugin)),
    };
    attachments: Attachment(AttachmentSpec) {
        attachments_of_volume: |attachment| Some(attachment.volume_key()),
        attachments_on_node: |attachment| Some(global(&attachment.spec.node)),
        attachments_with_disk: |attachment| Some(disk_key(&attachment.spec.plugin, &attachment.spec.external_id)),
        attachments_using_secret: |attachment| attachment.spec.secret.as_ref().cloned(),
    } rosters {
        attachments_of_plugin: |attachment| Some(global(&attachment.spec.plugin)),
    };
    snapshots: Snapshot(SnapshotSpec) {
        snapshots_of_volume: |snapshot| snapshot.spec.volume.as_ref().map(|volume| snapshot.key().sibling(volume)),
        snapshots_of_plugin: |snapshot| snapshot.plugin().map(global),
        snapshots_with_id: |snapshot| {
            Some(snapshot_key(snapshot.plugin()?, snapshot.status.external_id.as_ref().or(snapshot.spec.external_id.as_ref())?))
        },
        snapshots_using_secret: |snapshot| snapshot.secret(),
        snapshots_in_place: |snapshot| {
            snapshot.status.origin.as_ref().map(|origin| place_keys(&origin.plugin, &origin.topology)).unwrap_or_default()
        },
    };
    secrets: Secret(SecretSpec) {};
    nodes: Node(NodeSpec) {
        nodes_with_segment: segment_keys,
    };
    events: Event(EventSpec) {
        events_about_name: |event| Some(event.spec.about.key()),
        events_of_retained: |event| event.metadata.labels.get(RETAINED_LABEL).map(global),
    };
    tokens: Token(TokenSpec) {};
    epochs: Epoch(EpochSpec) {};
    transfers: Transfer(TransferSpec) {
        transfers_of_volume: |transfer| Some(transfer.volume_key()),
    };
    backups: Backup(BackupSpec) {
        backups_of_volume: |backup| Some(backup.volume_key()),
        backups_in_repository: |backup| Some(global(&backup.spec.repository)),
        backups_to_forget: |backup| backup.is_to_be_forgotten().then(|| global(&backup.spec.repository)),
    };
    repositories: Repository(RepositorySpec) {
        repositories_using_secret: |repository| Some(repository.secret()),
    };
    fence_policies: FencePolicy(FencePolicySpec) {
        fence_policies_using_secret: |policy| policy.spec.power.as_ref()?.secret(),
    };
}

/// The index key of a Node or Plugin.
pub fn global(name: &Name) -> Key {
    Key::global(name.clone())
}

/// The index key of the record that owns workers.
pub fn uid_key(owner: Uid) -> Key {
    Key::global(owner.to_string())
}

/// The index key of a plugin's disk.
pub fn disk_key(plugin: &Name, disk: &DiskId) -> Key {
    Key::new(plugin.clone(), disk.as_name().clone())
}

/// The index key of a snapshot in a plugin's storage.
pub fn snapshot_key(plugin: &Name, snapshot: &SnapshotId) -> Key {
    Key::new(plugin.clone(), snapshot.as_name().clone())
}

/// The index key of the id that a plugin instance has reported for its node.
pub fn storage_node_key(instance: &Allocation) -> Option<Key> {
    let id = &instance.fingerprint()?.node.as_ref()?.id;
    Some(Key::new(instance.spec.plugin()?.name.clone(), id.as_name().clone())).filter(|_| !id.is_empty())
}

/// The index key of one segment of a topology of `plugin`.
pub fn segment_key(plugin: &Name, (key, value): (&String, &String)) -> Key {
    Key::new(plugin.clone(), format!("{}={value}", key.to_ascii_lowercase()))
}

/// The key of one segment of each alternative. A node that reaches `places` has at least one of these segments.
pub fn place_keys(plugin: &Name, places: &[Topology]) -> Vec<Key> {
    places.iter().filter_map(|place| place.first_key_value()).map(|segment| segment_key(plugin, segment)).collect()
}

fn segment_keys(node: &Node) -> Vec<Key> {
    let plugins = node.status.plugins.iter();
    plugins
        .flat_map(|plugin| plugin.storage.topology.iter().map(|segment| segment_key(&plugin.name, segment)))
        .collect()
}

fn awaits_first_use(volume: &Volume) -> bool {
    volume.spec.create_on == Some(CreateOn::FirstUse) && volume.disk().is_none() && !volume.disk_state().may_exist()
}

fn owners_of_worker(allocation: &Allocation) -> Vec<Key> {
    let owners = allocation.metadata.owner_references.iter().filter(|_| allocation.is_worker());
    owners.map(|owner| uid_key(owner.uid)).collect()
}

fn secrets_of(allocation: &Allocation) -> Vec<Key> {
    secrets_named(&allocation.key(), &allocation.spec.tasks, &[])
}

fn secrets_named(owner: &Key, tasks: &[Task], templates: &[VolumeTemplate]) -> Vec<Key> {
    let of_volumes =
        templates.iter().flat_map(|template| [&template.spec.secret, &template.spec.node_secret]).flatten();
    tasks.iter().flat_map(Task::secrets).chain(of_volumes).map(|name| owner.resolve(name)).collect()
}

fn siblings<'a>(allocation: &Allocation, names: impl Iterator<Item = &'a Name>) -> Vec<Key> {
    names.map(|name| allocation.key().sibling(name)).collect()
}

impl View {
    pub fn revision(&self) -> Revision {
        self.revision
    }

    pub fn node(&self, name: &Name) -> Option<&Arc<Node>> {
        self.nodes.get(&global(name))
    }

    pub fn plugin(&self, name: &Name) -> Option<&Arc<Plugin>> {
        self.plugins.get(&global(name))
    }

    /// The nodes on which `plugin` has reported a topology that reaches one of `places`.
    pub fn nodes_within<'a>(&'a self, plugin: &Name, places: &[Topology]) -> impl Iterator<Item = &'a Arc<Node>> {
        places.iter().flat_map(move |place| {
            let groups = place.iter().map(|segment| self.nodes_with_segment(&segment_key(plugin, segment)));
            let candidates = groups.min_by_key(|group| group.len()).unwrap_or_default();
            candidates.iter().filter(move |node| {
                node.plugin(plugin).is_some_and(|it| reaches(&it.storage.topology, std::slice::from_ref(place)))
            })
        })
    }

    /// What any instance of the plugin wants known before snapshots are scheduled.
    pub fn snapshot_cost(&self, plugin: &Name) -> Option<&str> {
        let fingerprints = self.controllers_of_plugin(&global(plugin)).iter().filter_map(|it| it.fingerprint());
        fingerprints.map(|it| it.snapshot_cost.as_str()).find(|cost| !cost.is_empty())
    }

    pub fn system_jobs(&self) -> &[Arc<Job>] {
        self.system_jobs_by(&Key::default())
    }

    pub fn epoch(&self) -> Option<&Arc<Epoch>> {
        self.epochs.get(&Key::global(EpochSpec::NAME))
    }

    pub fn epoch_number(&self) -> u64 {
        self.epoch().map_or(0, |epoch| epoch.spec.number)
    }

    pub fn is_recovering(&self) -> bool {
        self.epoch().is_some_and(|epoch| epoch.spec.recovering)
    }

    /// The records that name `owner` as their owner, other than Allocations and JobVersions.
    pub fn dependents(&self, owner: Uid) -> impl Iterator<Item = &Ref> {
        self.dependents.get(&owner).into_iter().flatten()
    }

    /// The `deletionTimestamp` for a deletion that is asked for `now`. A source is kept for the Volumes that asked to
    /// be copied from it before its deletion. The timestamp is therefore never earlier than their creation, even if the
    /// clock has been set back.
    pub fn deletion_time(&self, target: &Ref, now: Timestamp) -> Timestamp {
        let copies = match target.kind {
            Kind::Volume => self.volumes_to_clone(&target.key()),
            Kind::Snapshot => self.volumes_to_restore(&target.key()),
            _ => &[],
        };
        copies.iter().filter_map(|copy| copy.metadata.creation_timestamp).fold(now, Timestamp::max)
    }

    /// How many Events may be trimmed. Those of retained disks and snapshots may not.
    pub fn count_passing_events(&self) -> usize {
        self.events_by_age.len()
    }

    /// The Events that may be trimmed.
    pub fn events_oldest_first(&self) -> impl Iterator<Item = &Arc<Event>> {
        self.events_by_age.iter().filter_map(|(_, key)| self.events.get(key))
    }

    pub fn advance_to(&mut self, revision: Revision) {
        self.revision = revision;
    }

    /// Stores `new` under `target`, or removes what is there.
    pub fn apply(&mut self, target: &Ref, mut new: Option<Object>) -> Change {
        if let Some(new) = &mut new {
            self.likeness_of(new).into_iter().flatten().for_each(|other| share(new, &other));
        }
        let old = self.replace(target, new.as_ref());
        if let Some(old) = &old {
            self.unlink(target, old);
        }
        if let Some(new) = &new {
            self.link(target, new);
        }
        Change { old, new }
    }

    /// The records that `object` is likely to have much in common with.
    fn likeness_of(&self, object: &Object) -> [Option<Object>; 2] {
        match object {
            Object::Allocation(it) => ends(self.allocations_of_job(&it.key().sibling(&it.spec.job))),
            Object::Attachment(it) => ends(self.attachments_on_node(&global(&it.spec.node))),
            Object::Volume(it) => match it.metadata.labels.get(JOB_LABEL) {
                Some(job) => ends(self.volumes_of_job(&it.key().sibling(job))),
                None => [None, None],
            },
            _ => [None, None],
        }
    }

    fn link(&mut self, target: &Ref, object: &Object) {
        if let Object::Event(event) = object
            && !event.metadata.labels.contains_key(RETAINED_LABEL)
        {
            self.events_by_age.insert((event.metadata.resource_version, event.key()));
        }
        for owner in owners(object) {
            self.dependents.entry(owner).or_default().insert(target.clone());
        }
    }

    fn unlink(&mut self, target: &Ref, object: &Object) {
        if let Object::Event(event) = object {
            self.events_by_age.remove(&(event.metadata.resource_version, event.key()));
        }
        for owner in owners(object) {
            if self.dependents.get_mut(&owner).is_some_and(|rest| rest.remove(target) && rest.is_empty()) {
                self.dependents.remove(&owner);
            }
        }
    }
}

fn ends<S: Spec>(group: &[Arc<Record<S>>]) -> [Option<Object>; 2] {
    [group.last(), group.first()].map(|end| end.cloned().map(S::wrap))
}

fn owners(object: &Object) -> impl Iterator<Item = Uid> {
    let indexed_by_job = matches!(object, Object::Allocation(_) | Object::JobVersion(_));
    object.metadata().owner_references.iter().filter(move |_| !indexed_by_job).map(|owner| owner.uid)
}
