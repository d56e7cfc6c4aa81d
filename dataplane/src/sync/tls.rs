//! TLS 1.3 between holders of one secret.
//!
//! The secret yields an Ed25519 key, which both ends present as a raw public key (RFC 7250) and
//! prove to have. So there are no certificates to issue or to expire.

use std::io;
use std::sync::Arc;

use ring::hkdf;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{AlwaysResolvesClientRawPublicKeys, Resumption};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls13_signature_with_raw_key};
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName, UnixTime};
use rustls::server::AlwaysResolvesServerRawPublicKeys;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::sign::CertifiedKey;
use rustls::version::TLS13;
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, DistinguishedName, Error, ServerConfig,
    SignatureScheme,
};
use tokio::net::TcpStream;
use tokio_rustls::{TlsAcceptor, TlsConnector, TlsStream};

/// What comes before the 32 bytes of an Ed25519 private key in PKCS #8 (RFC 8410).
const PKCS8: [u8; 16] = [0x30, 46, 2, 1, 0, 0x30, 5, 6, 3, 0x2b, 0x65, 0x70, 4, 34, 4, 32];

/// A key for one purpose, which says nothing about the secret or its other keys.
pub fn derive(secret: &[u8], purpose: &str) -> [u8; 32] {
    let (mut key, purpose) = ([0; 32], [purpose.as_bytes()]);
    let extracted = hkdf::Salt::new(hkdf::HKDF_SHA256, b"sidelane sync").extract(secret);
    let expanded = extracted.expand(&purpose, hkdf::HKDF_SHA256);
    expanded.and_then(|expanded| expanded.fill(&mut key)).expect("SHA-256 has 32 bytes");
    key
}

pub struct Tls {
    connector: TlsConnector,
    acceptor: TlsAcceptor,
}

impl Tls {
    pub fn new(secret: &[u8]) -> Result<Self, Error> {
        #[expect(deprecated, reason = "only for its lack of post-quantum key exchange")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let private = PrivatePkcs8KeyDer::from([&PKCS8[..], &derive(secret, "tls")].concat());
        let private = provider.key_provider.load_private_key(private.into())?;
        let public = private.public_key().expect("an Ed25519 key has a public half").to_vec();
        let algorithms = provider.signature_verification_algorithms;
        let verifier = Arc::new(SameKey { public: public.clone(), algorithms });
        let key = Arc::new(CertifiedKey::new(vec![public.into()], private));

        let mut client = ClientConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&[&TLS13])?
            .dangerous()
            .with_custom_certificate_verifier(verifier.clone())
            .with_client_cert_resolver(Arc::new(AlwaysResolvesClientRawPublicKeys::new(
                key.clone(),
            )));
        client.resumption = Resumption::disabled();
        let mut server = ServerConfig::builder_with_provider(provider)
            .with_protocol_versions(&[&TLS13])?
            .with_client_cert_verifier(verifier)
            .with_cert_resolver(Arc::new(AlwaysResolvesServerRawPublicKeys::new(key)));
        server.send_tls13_tickets = 0;
        Ok(Self { connector: Arc::new(client).into(), acceptor: Arc::new(server).into() })
    }

    pub async fn connect(&self, stream: TcpStream) -> io::Result<TlsStream<TcpStream>> {
        let name = ServerName::from(stream.peer_addr()?.ip());
        Ok(self.connector.connect(name, stream).await.map_err(explain)?.into())
    }

    pub async fn accept(&self, stream: TcpStream) -> io::Result<TlsStream<TcpStream>> {
        Ok(self.acceptor.accept(stream).await.map_err(explain)?.into())
    }
}

fn explain(error: io::Error) -> io::Error {
    match error.get_ref().and_then(|cause| cause.downcast_ref()) {
        Some(Error::InvalidCertificate(CertificateError::ApplicationVerificationFailure)) => {
            io::Error::other("it has another secret; give all replicas the same `secret_file`")
        }
        Some(_) => io::Error::other(format!("it is no replica ({error}); check the address")),
        None => error,
    }
}

/// Accepts only our own public key.
#[derive(Debug)]
struct SameKey {
    public: Vec<u8>,
    algorithms: WebPkiSupportedAlgorithms,
}

type Signed = Result<HandshakeSignatureValid, Error>;

impl SameKey {
    fn check(&self, presented: &CertificateDer) -> Result<(), Error> {
        let is_ours = presented.as_ref() == self.public;
        is_ours.then_some(()).ok_or(CertificateError::ApplicationVerificationFailure.into())
    }
}

/// The methods that the verifiers of both ends have in common.
macro_rules! signatures {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer,
            _: &DigitallySignedStruct,
        ) -> Signed {
            Err(rustls::PeerIncompatible::Tls12NotOffered.into())
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            _: &CertificateDer,
            signature: &DigitallySignedStruct,
        ) -> Signed {
            let public = self.public.as_slice().into();
            verify_tls13_signature_with_raw_key(message, &public, signature, &self.algorithms)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            vec![SignatureScheme::ED25519]
        }

        fn requires_raw_public_keys(&self) -> bool {
            true
        }
    };
}

impl ServerCertVerifier for SameKey {
    fn verify_server_cert(
        &self,
        presented: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.check(presented).map(|()| ServerCertVerified::assertion())
    }

    signatures!();
}

impl ClientCertVerifier for SameKey {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        presented: &CertificateDer,
        _: &[CertificateDer],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.check(presented).map(|()| ClientCertVerified::assertion())
    }

    signatures!();
}

#[cfg(test)]
mod tests {
    use rustls::client::ResolvesClientCert;
    use tokio::net::TcpListener;

    use super::*;

    async fn is_accepted(server: &Tls, client: ClientConfig) -> bool {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let client = Tls { connector: Arc::new(client).into(), acceptor: server.acceptor.clone() };
        let stream = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        let accept = async { server.accept(listener.accept().await.unwrap().0).await };
        tokio::join!(accept, client.connect(stream)).0.is_ok()
    }

    #[tokio::test]
    async fn a_client_must_prove_that_it_has_the_secret() {
        let [ours, other] = [b"one secret", b"the second"].map(|secret| Tls::new(secret).unwrap());
        let key = |tls: &Tls| tls.connector.config().client_auth_cert_resolver.resolve(&[], &[]);
        let [ours_key, other_key] = [&ours, &other].map(|tls| key(tls).unwrap());
        for (public, private, expected) in [
            (&ours_key, &ours_key, true),
            (&other_key, &other_key, false),
            (&ours_key, &other_key, false),
        ] {
            let key = CertifiedKey::new(public.cert.clone(), private.key.clone());
            let resolver: Arc<dyn ResolvesClientCert> =
                Arc::new(AlwaysResolvesClientRawPublicKeys::new(key.into()));
            let mut client = ClientConfig::clone(ours.connector.config());
            client.client_auth_cert_resolver = resolver;
            assert_eq!(is_accepted(&ours, client).await, expected);
        }
    }
}
