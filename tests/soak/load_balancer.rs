//! One address for the Vault servers, like a Kubernetes Service. Each new connection goes to any
//! ready server, active or standby, and stays there even if that server fails.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::net::{TcpListener, TcpStream};
use tokio_util::sync::CancellationToken;

use crate::SECOND;
use keymount_harness::{HOST, HTTP_CLIENT, RUNTIME};

#[derive(Default)]
pub(crate) struct LoadBalancer {
    ready: Mutex<Vec<u16>>,
    pinned_port: Mutex<Option<u16>>,
    connections: Mutex<CancellationToken>,
}

impl LoadBalancer {
    pub(crate) fn start(port: u16, members: [u16; 3]) -> Arc<Self> {
        let load_balancer = Arc::new(Self::default());
        let listener = RUNTIME.block_on(TcpListener::bind((HOST, port))).unwrap();
        RUNTIME.spawn(load_balancer.clone().serve(listener, members));
        for member in members {
            RUNTIME.spawn(load_balancer.clone().probe_readiness(member));
        }
        load_balancer
    }

    /// Closes all connections, and routes new ones to `member` while it is ready.
    pub(crate) fn pin_connections_to(&self, member: u16) {
        *self.pinned_port.lock() = Some(member);
        std::mem::take(&mut *self.connections.lock()).cancel();
    }

    async fn probe_readiness(self: Arc<Self>, member: u16) {
        loop {
            let health = HTTP_CLIENT.get(format!(
                "https://{HOST}:{member}/v1/sys/health?standbyok=true"
            ));
            let is_ready = health
                .timeout(2 * SECOND)
                .send()
                .await
                .is_ok_and(|response| response.status() == 200);
            {
                let mut ready = self.ready.lock();
                ready.retain(|port| *port != member);
                if is_ready {
                    ready.push(member);
                }
            }
            self.pinned_port
                .lock()
                .take_if(|port| *port == member && !is_ready);
            tokio::time::sleep(SECOND).await;
        }
    }

    async fn serve(self: Arc<Self>, listener: TcpListener, members: [u16; 3]) {
        loop {
            let (mut client, _) = listener.accept().await.unwrap();
            let ready = fastrand::choice(self.ready.lock().iter().copied());
            let member = self
                .pinned_port
                .lock()
                .or(ready)
                .or(fastrand::choice(members))
                .unwrap();
            let forward = async move {
                let mut server = TcpStream::connect((HOST, member)).await?;
                client.set_nodelay(true).and(server.set_nodelay(true))?;
                tokio::io::copy_bidirectional(&mut client, &mut server).await
            };
            tokio::spawn(
                self.connections
                    .lock()
                    .clone()
                    .run_until_cancelled_owned(forward),
            );
        }
    }
}
