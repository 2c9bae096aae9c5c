//! Attaches volumes to nodes. An attachment is only an entry in the volume's record, but no node stages without one.

use std::path::Path;

use tonic::Status;

use super::Driver;
use super::error::Result;
use super::pool::{Attachment, Kind, Volume};
use super::request::{Access, required};
use crate::proto::csi;

impl Driver {
    pub(super) fn controller_publish_volume(
        &self,
        request: csi::ControllerPublishVolumeRequest,
    ) -> Result<csi::ControllerPublishVolumeResponse> {
        let id = required("volume_id", &request.volume_id)?;
        let node = required("node_id", &request.node_id)?;
        let access = Access::parse(request.volume_capability.as_ref())?;
        let (held, mut volume) = self.pool.hold_existing::<Volume>(id)?;
        if !self.pool.was_opened_by(node)? {
            let advice = if self.pool.is_per_node() { "" } else { "; share that folder with it, or use --per-node" };
            let pool = self.pool.root().display();
            return Err(Status::not_found(format!("node {node:?} has never opened the pool {pool}{advice}")));
        }
        access.fits(volume.backing, self.pool.is_per_node()).map_err(Status::invalid_argument)?;

        let shared = access.multi_node();
        match volume.attachments.get(node) {
            Some(existing) if existing.shared == shared => {}
            Some(_) => {
                return Err(Status::already_exists(format!("{id} is attached to {node} in another access mode")));
            }
            None => {
                if let Some((other, _)) = volume.attachments.iter().find(|(_, other)| !(shared && other.shared)) {
                    return Err(Status::failed_precondition(format!("{id} is attached to node {other}")));
                }
                volume.attachments.insert(node.to_owned(), Attachment { shared, ..Attachment::default() });
                held.write(&volume)?;
            }
        }
        Ok(csi::ControllerPublishVolumeResponse::default())
    }

    pub(super) fn controller_unpublish_volume(
        &self,
        request: csi::ControllerUnpublishVolumeRequest,
    ) -> Result<csi::ControllerUnpublishVolumeResponse> {
        let done = Ok(csi::ControllerUnpublishVolumeResponse {});
        let Some(id) = self.pool.parse(Kind::Volume, required("volume_id", &request.volume_id)?)? else { return done };
        let held = self.pool.hold(id)?;
        let Some(mut volume) = held.read::<Volume>()? else { return done };

        let named = |node: &String, _: &mut _| request.node_id.is_empty() || *node == request.node_id;
        let leaving: Vec<_> = volume.attachments.extract_if(.., named).collect();
        for (node, attachment) in &leaving {
            // A dead machine can never unstage, nor can the machine that replaces it. Only a live one must therefore
            // unstage before the detach.
            let is_gone = |path: &Path| *node == self.node && matches!(path.try_exists(), Ok(false));
            if let Some(path) = attachment.staged.as_deref().filter(|path| !is_gone(path))
                && self.pool.is_open_on(node, &attachment.boot)?
            {
                return Err(Status::failed_precondition(format!(
                    "{id} is still staged on node {node}, where csi-local is running; unstage it, stop that node, or, \
                     if a former agent left it there, unmount and remove {}",
                    path.display()
                )));
            }
        }
        if !leaving.is_empty() {
            held.write(&volume)?;
        }
        done
    }
}
